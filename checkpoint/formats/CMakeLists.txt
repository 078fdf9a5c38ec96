target_sources(tess_offline_objects PRIVATE
  catalog.c chunks.c cover.c find_weights.c reader.c text.c writer.c
  hf_config.c safetensors_header.c safetensors_notes.c safetensors_reader.c safetensors_writer.c
  dcp_reader.c pickle.c pickle_types.c torch_names.c torch_save.c zip.c
  lzf.c plain_hdf5_reader.c plain_hdf5_scan.c)
