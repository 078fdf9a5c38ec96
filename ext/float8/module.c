/* The entry of float8.so. */
#include <tessera/float8.h>

tess_status tess_extension_init(const char *config, tess_extension **out) {
    if (!config || !*config) return tess_float8_create(out);
    return tess_error_set(TESS_ERR_ARGUMENT, "float8 takes no config, but got \"%s\"", config);
}
