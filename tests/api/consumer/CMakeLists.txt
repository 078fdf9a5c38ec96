# A project outside Tessera that builds client.c as C and as C++. It takes Tessera from TESSERA_GIT
# if that is set, and otherwise from an installed package.
cmake_minimum_required(VERSION 3.22)
project(Consumer LANGUAGES C CXX)

if(TESSERA_GIT)
  include(FetchContent)
  FetchContent_Declare(tessera GIT_REPOSITORY ${TESSERA_GIT} GIT_TAG ${TESSERA_COMMIT})
  FetchContent_MakeAvailable(tessera)
else()
  find_package(Tessera 0.1 REQUIRED COMPONENTS static)
endif()

configure_file(client.c client.cpp COPYONLY)
add_executable(client_c client.c)
add_executable(client_cxx ${CMAKE_CURRENT_BINARY_DIR}/client.cpp)
add_executable(client_static client.c)
target_compile_features(client_cxx PRIVATE cxx_std_20)
target_link_libraries(client_c PRIVATE Tessera::tessera)
target_link_libraries(client_cxx PRIVATE Tessera::tessera)
target_link_libraries(client_static PRIVATE Tessera::tessera_static)
