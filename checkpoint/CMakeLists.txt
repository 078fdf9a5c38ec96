target_sources(tess_offline_objects PRIVATE
  io/draft.c io/file.c io/spool.c io/thread.c
  native/checksum.c native/fetch.c native/folder.c native/hdf5_image.c native/hdf5_view.c
  native/header.c native/manifest.c native/manifest_build.c native/manifest_read.c native/output.c
  native/reader.c native/reindex.c native/skeleton.c native/writer.c)
tess_add_isa_variants(tess_offline_objects native/checksum_kernel.c)

target_sources(tess_runtime_objects PRIVATE
  load/load.c load/match.c load/report.c ranks/together.c ranks/transfer.c
  save/assign.c save/merge.c save/offer.c save/prepare.c save/save.c save/saver.c save/stream.c
  series/find.c series/series.c)

add_subdirectory(formats)
add_subdirectory(tool)
