# Appends the sources of one folder to a target.
function(tess_folder_sources target folder)
  list(TRANSFORM ARGN PREPEND ${folder}/)
  target_sources(${target} PRIVATE ${ARGN})
endfunction()

target_sources(tess_offline_objects PRIVATE find_weights.c fingerprint.c reader.c writer.c)
tess_folder_sources(tess_offline_objects io draft.c file.c spool.c thread.c)
tess_folder_sources(tess_offline_objects format
  catalog.c chunks.c cover.c text.c torch_names.c weight_files.c)
tess_folder_sources(tess_offline_objects native
  checksum.c fetch.c folder.c hdf5_image.c hdf5_view.c header.c manifest.c manifest_build.c
  manifest_read.c output.c reader.c reindex.c skeleton.c writer.c)
tess_add_isa_variants(tess_offline_objects native/checksum_kernel.c)
tess_folder_sources(tess_offline_objects foreign/safetensors
  hf_config.c safetensors_header.c safetensors_notes.c safetensors_reader.c safetensors_writer.c)
tess_folder_sources(tess_offline_objects foreign/torch
  dcp_metadata.c dcp_reader.c dcp_writer.c flatten.c pickle.c pickle_types.c pickler.c torch_file.c
  torch_reader.c torch_save.c zip.c)
tess_folder_sources(tess_offline_objects foreign/hdf5 lzf.c plain_hdf5_reader.c plain_hdf5_scan.c)

tess_folder_sources(tess_runtime_objects distributed
  load/load.c load/match.c load/report.c ranks/together.c ranks/transfer.c
  save/assign.c save/merge.c save/offer.c save/prepare.c save/save.c save/saver.c save/gather.c
  series/find.c series/journal.c series/keep.c series/series.c)

add_subdirectory(tool)
