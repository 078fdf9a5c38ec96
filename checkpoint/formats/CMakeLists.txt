target_sources(tess_offline_objects PRIVATE
  catalog.c chunks.c cover.c hf_config.c reader.c safetensors_header.c safetensors_notes.c
  safetensors_reader.c safetensors_writer.c text.c torch_names.c writer.c)
