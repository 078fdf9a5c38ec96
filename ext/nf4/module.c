/* The entry of nf4.so. */
#include <string.h>
#include <tessera/nf4.h>

tess_status tess_extension_init(const char *config, tess_extension **out) {
    if (!config || !*config || strcmp(config, "dtensor") == 0) return tess_nf4_create(NULL, out);
    if (strcmp(config, "plain") == 0) return tess_nf4_create(tess_extension_plain(), out);
    return tess_error_set(TESS_ERR_ARGUMENT, "the config is \"%s\"; expected dtensor or plain",
                          config);
}
