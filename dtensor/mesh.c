#include <tessera/mesh.h>
