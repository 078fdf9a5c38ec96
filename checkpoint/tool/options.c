#include "tool.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

void print_help(void) {
    puts("usage: tessera inspect CKPT [--stats] [--shards NAME] [--json]\n"
         "       tessera verify CKPT [--json]\n"
         "       tessera diff A B [--atol X] [--rtol X] [--ignore-values] [--json]\n"
         "       tessera convert SRC DST --to sharded|full|safetensors [--only model] [options]\n"
         "       tessera index CKPT\n"
         "\n"
         "  inspect  lists tensors, small values and the saved mesh\n"
         "  verify   checks checksums and coverage, and lists every damaged tensor\n"
         "  diff     compares two checkpoints of any formats and meshes\n"
         "  convert  writes another format; a DST ending in .safetensors is one file\n"
         "  index    adds the virtual datasets that a very large save left out\n"
         "\n"
         "Reads Tessera's sharded and full HDF5, plain HDF5, safetensors files, Hugging Face\n"
         "folders and PyTorch DCP folders, native or safetensors.\n"
         "\n"
         "All commands but index:\n"
         "  --only GROUP          keep the names under GROUP/, such as model\n"
         "  --include PATTERN     keep the names that match; may be repeated\n"
         "  --exclude PATTERN     leave out the names that match; may be repeated\n"
         "  --max-memory SIZE     for the whole process (default 256MiB)\n"
         "  --no-checksums        read damaged payload as it is (not for verify)\n"
         "  --quiet               no progress, and no summary of a conversion\n"
         "inspect:\n"
         "  --stats               minimum, maximum, and counts of NaNs and infinities\n"
         "  --shards NAME         draw how this tensor is stored\n"
         "diff (bit for bit without a tolerance):\n"
         "  --atol X, --rtol X    accept |a - b| <= atol + rtol * |b|, and differing types\n"
         "  --ignore-values       compare tensors only\n"
         "convert:\n"
         "  --dtype TYPE          cast floating-point tensors: f32, bf16, f16, f64, f8_e4m3, "
         "f8_e5m2\n"
         "  --rename OLD=NEW      replace a prefix of the names; may be repeated\n"
         "  --config DIR          take config.json and the tokenizer files from this folder\n"
         "  --max-file-size SIZE  of each file in a Hugging Face folder (default 5GB)\n"
         "  --mesh dp=2,tp=2      pre-split a sharded checkpoint for this mesh\n"
         "  --plan FILE           JSON: {\"*.o_proj.weight\": {\"tp\": 1, \"dp\": 0}, \"*\": "
         "{\"dp\": 0}}\n"
         "  --force               replace a checkpoint at DST\n"
         "  --no-sync             do not wait for the disk; not with --force\n"
         "\n"
         "Exit status: 0 success, 1 failure or difference, 2 wrong usage.");
}

static const char *const command_names[] = {"inspect", "verify", "diff", "convert", "index"};

#define USAGE(...) FAIL(TESS_ERR_ARGUMENT, __VA_ARGS__)

static tess_status parse_size(const char *text, int64_t *bytes) {
    static const struct {
        const char *unit;
        double scale;
    } units[] = {{"", 1},       {"B", 1},        {"K", 0x1p10},   {"KiB", 0x1p10}, {"KB", 1e3},
                 {"M", 0x1p20}, {"MiB", 0x1p20}, {"MB", 1e6},     {"G", 0x1p30},   {"GiB", 0x1p30},
                 {"GB", 1e9},   {"T", 0x1p40},   {"TiB", 0x1p40}, {"TB", 1e12}};
    char *unit = NULL;
    const double number = strtod(text, &unit);
    unit += *unit == ' ';
    for (size_t i = 0; i < COUNT_OF(units); i++) {
        const double value = number * units[i].scale;
        if (strcasecmp(unit, units[i].unit) != 0 || !(value >= 1 && value < 0x1p62)) continue;
        *bytes = (int64_t)value;
        return TESS_OK;
    }
    return USAGE("'%s' is not a size such as 64MiB or 5GB", text);
}

static tess_status parse_tolerance(const char *text, double *value) {
    char *end = NULL;
    *value = strtod(text, &end);
    if (end != text && !*end && isfinite(*value) && *value >= 0) return TESS_OK;
    return USAGE("'%s' is not a number from 0 up", text);
}

static tess_status parse_format(const char *text, tess_format *format) {
    for (*format = TESS_FORMAT_SHARDED; *format <= TESS_FORMAT_SAFETENSORS; ++*format) {
        if (strcmp(text, tess_format_name(*format)) == 0) return TESS_OK;
    }
    return USAGE("'%s' is not sharded, full or safetensors", text);
}

static tess_status parse_dtype(const char *text, tess_dtype *dtype) {
    static const char *const torch_names[][2] = {{"float32", "f32"}, {"bfloat16", "bf16"},
                                                 {"float16", "f16"}, {"float64", "f64"},
                                                 {"fp32", "f32"},    {"fp16", "f16"}};
    for (size_t i = 0; i < COUNT_OF(torch_names); i++) {
        if (strcmp(text, torch_names[i][0]) == 0) text = torch_names[i][1];
    }
    if (tess_dtype_parse(text, dtype) == TESS_OK && tess_dtype_is_float(*dtype)) return TESS_OK;
    return USAGE("'%s' is not f32, bf16, f16, f64, f8_e4m3 or f8_e5m2", text);
}

static tess_status parse_mesh(const char *text, options *opts) {
    tess_shape *mesh = &opts->writer.mesh;
    if (mesh->ndim) return USAGE("it is given twice");
    for (const char *at = text; at; mesh->ndim++) {
        const size_t name_bytes = strcspn(at, "=,");
        char *end = NULL;
        const int64_t size = at[name_bytes] == '=' ? strtoll(at + name_bytes + 1, &end, 10) : 0;
        if (name_bytes == 0 || size < 1 || size > INT32_MAX || (*end && *end != ',') ||
            mesh->ndim == TESS_MAX_AXES) {
            return USAGE("'%s' is not a mesh such as dp=2,tp=2", text);
        }
        char *name = opts->axis_names[mesh->ndim] = strndup(at, name_bytes);
        if (!name) return FAIL(TESS_ERR_MEMORY, "out of memory");
        for (int axis = 0; axis < mesh->ndim; axis++) {
            if (strcmp(opts->axis_names[axis], name) == 0)
                return USAGE("two axes are named '%s'", name);
        }
        mesh->dims[mesh->ndim] = size;
        at = *end ? end + 1 : NULL;
    }
    opts->writer.axis_names = (const char *const *)opts->axis_names;
    return TESS_OK;
}

typedef enum option_id {
    OPT_ONLY = ONLY,
    OPT_INCLUDE = INCLUDE,
    OPT_EXCLUDE = EXCLUDE,
    OPT_RENAME = RENAME,
    OPT_MAX_MEMORY,
    OPT_SHARDS,
    OPT_ATOL,
    OPT_RTOL,
    OPT_TO,
    OPT_DTYPE,
    OPT_CONFIG,
    OPT_MAX_FILE_SIZE,
    OPT_MESH,
    OPT_PLAN,
    FIRST_FLAG, /* those from here on take no value */
    OPT_JSON = FIRST_FLAG,
    OPT_NO_CHECKSUMS,
    OPT_QUIET,
    OPT_STATS,
    OPT_IGNORE_VALUES,
    OPT_FORCE,
    OPT_NO_SYNC,
    OPTION_COUNT
} option_id;

#define FOR(name) (1U << (name))
#define READERS (FOR(INSPECT) | FOR(VERIFY) | FOR(DIFF) | FOR(CONVERT))

static const struct {
    const char *name;
    unsigned commands;
} known[OPTION_COUNT] = {[OPT_ONLY] = {"--only", READERS},
                         [OPT_INCLUDE] = {"--include", READERS},
                         [OPT_EXCLUDE] = {"--exclude", READERS},
                         [OPT_RENAME] = {"--rename", FOR(CONVERT)},
                         [OPT_MAX_MEMORY] = {"--max-memory", READERS},
                         [OPT_SHARDS] = {"--shards", FOR(INSPECT)},
                         [OPT_ATOL] = {"--atol", FOR(DIFF)},
                         [OPT_RTOL] = {"--rtol", FOR(DIFF)},
                         [OPT_TO] = {"--to", FOR(CONVERT)},
                         [OPT_DTYPE] = {"--dtype", FOR(CONVERT)},
                         [OPT_CONFIG] = {"--config", FOR(CONVERT)},
                         [OPT_MAX_FILE_SIZE] = {"--max-file-size", FOR(CONVERT)},
                         [OPT_MESH] = {"--mesh", FOR(CONVERT)},
                         [OPT_PLAN] = {"--plan", FOR(CONVERT)},
                         [OPT_JSON] = {"--json", READERS & ~FOR(CONVERT)},
                         [OPT_NO_CHECKSUMS] = {"--no-checksums", READERS & ~FOR(VERIFY)},
                         [OPT_QUIET] = {"--quiet", READERS},
                         [OPT_STATS] = {"--stats", FOR(INSPECT)},
                         [OPT_IGNORE_VALUES] = {"--ignore-values", FOR(DIFF)},
                         [OPT_FORCE] = {"--force", FOR(CONVERT)},
                         [OPT_NO_SYNC] = {"--no-sync", FOR(CONVERT)}};

static tess_status set_value(options *opts, option_id id, const char *value) {
    switch (id) {
    case OPT_MAX_MEMORY: return parse_size(value, &opts->max_memory_bytes);
    case OPT_MAX_FILE_SIZE: return parse_size(value, &opts->writer.max_file_bytes);
    case OPT_ATOL: return parse_tolerance(value, &opts->atol);
    case OPT_RTOL: return parse_tolerance(value, &opts->rtol);
    case OPT_TO: return parse_format(value, &opts->writer.format);
    case OPT_DTYPE: return parse_dtype(value, &opts->dtype);
    case OPT_MESH: return parse_mesh(value, opts);
    case OPT_SHARDS: opts->shards = value; return TESS_OK;
    case OPT_CONFIG: opts->config = value; return TESS_OK;
    case OPT_PLAN: opts->plan = value; return TESS_OK;
    default:
        if (id == OPT_RENAME && !strchr(value, '=')) return USAGE("'%s' is not OLD=NEW", value);
        opts->filters[opts->filter_count++] = (filter){.kind = (filter_kind)id, .text = value};
        return TESS_OK;
    }
}

/* Takes the option at argv[*at], and its value, which follows it or an equals sign. */
static tess_status take_option(options *opts, char **argv, int *at, bool *given) {
    const char *word = argv[*at];
    const size_t length = strcspn(word, "=");
    option_id id = 0;
    while (id < OPTION_COUNT &&
           (strlen(known[id].name) != length || strncmp(word, known[id].name, length) != 0))
        id++;
    if (id == OPTION_COUNT || !(known[id].commands & FOR(opts->command))) {
        return USAGE("%s has no option %.*s", command_names[opts->command], (int)length, word);
    }
    given[id] = true;
    if (id >= FIRST_FLAG)
        return word[length] ? USAGE("%s takes no value", known[id].name) : TESS_OK;
    const char *value = word[length] ? word + length + 1 : argv[++*at];
    if (!value || !*value) return USAGE("%s needs a value", known[id].name);
    return tess_error_wrap(set_value(opts, id, value), "%s", known[id].name);
}

static tess_status finish(options *opts, const bool *given) {
    opts->json = given[OPT_JSON];
    opts->skip_checksums = given[OPT_NO_CHECKSUMS];
    opts->quiet = given[OPT_QUIET];
    opts->stats = given[OPT_STATS];
    opts->ignore_values = given[OPT_IGNORE_VALUES];
    opts->tolerant = given[OPT_ATOL] || given[OPT_RTOL];
    opts->writer.overwrite = given[OPT_FORCE];
    opts->writer.skip_sync = given[OPT_NO_SYNC];
    if (opts->command != CONVERT) return TESS_OK;
    if (given[OPT_NO_SYNC] && given[OPT_FORCE]) {
        return USAGE("--no-sync with --force could lose both the old and the new checkpoint");
    }
    const tess_format to = opts->writer.format;
    if (!given[OPT_TO]) return USAGE("convert needs --to sharded, --to full or --to safetensors");
    if (given[OPT_PLAN] && !given[OPT_MESH]) return USAGE("--plan needs --mesh");
    if (given[OPT_MESH] && to != TESS_FORMAT_SHARDED) return USAGE("--mesh needs --to sharded");
    if (given[OPT_MAX_FILE_SIZE] && !writes_hugging_face_folder(opts)) {
        return USAGE("--max-file-size needs --to safetensors and a folder as DST");
    }
    return TESS_OK;
}

bool writes_hugging_face_folder(const options *opts) {
    const char *extension = strrchr(opts->paths[1], '.');
    return opts->writer.format == TESS_FORMAT_SAFETENSORS &&
           !(extension && strcmp(extension, ".safetensors") == 0);
}

tess_status options_parse(int argc, char **argv, options *opts) {
    *opts = (options){.max_memory_bytes = 256 * MIB, .writer = TESS_WRITER_OPTS()};
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        opts->help |= strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0;
        opts->version |= strcmp(argv[i], "--version") == 0;
    }
    if (argc < 2) return USAGE("name a command: inspect, verify, diff, convert or index");
    opts->help |= strcmp(argv[1], "help") == 0;
    if (opts->help || opts->version) return TESS_OK;
    while (strcmp(argv[1], command_names[opts->command]) != 0) {
        if (opts->command == INDEX) return USAGE("'%s' is not a command", argv[1]);
        opts->command++;
    }
    TRY(NEW(opts->filters, argc));
    const int wanted = opts->command == DIFF || opts->command == CONVERT ? 2 : 1;
    bool given[OPTION_COUNT] = {false}, only_paths = false;
    int found = 0;
    for (int i = 2; i < argc; i++) {
        if (!only_paths && strcmp(argv[i], "--") == 0) {
            only_paths = true;
        } else if (!only_paths && argv[i][0] == '-') {
            TRY(take_option(opts, argv, &i, given));
        } else if (found++ < wanted) {
            opts->paths[found - 1] = argv[i];
        }
    }
    if (found != wanted)
        return USAGE("%s takes %s, not %d", argv[1], format_count(wanted, "path").text, found);
    return finish(opts, given);
}

void options_clear(options *opts) {
    free(opts->filters);
    for (int axis = 0; axis < TESS_MAX_AXES; axis++) free(opts->axis_names[axis]);
}
