target_sources(tess_offline_objects PRIVATE io/draft.c io/file.c io/spool.c io/thread.c)

add_subdirectory(formats)
add_subdirectory(tool)
