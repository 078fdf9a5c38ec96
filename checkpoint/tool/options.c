#include "flags.h"
#include "tool.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char *const command_names[] = {"inspect", "verify", "diff", "convert", "index"};

#define USAGE(...) FAIL(TESS_ERR_ARGUMENT, __VA_ARGS__)

static tess_status parse_size(const char *text, void *bytes) {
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
        *(int64_t *)bytes = (int64_t)value;
        return TESS_OK;
    }
    return USAGE("'%s' is not a size such as 64MiB or 5GB", text);
}

static tess_status parse_tolerance(const char *text, void *field) {
    double *value = field;
    char *end = NULL;
    *value = strtod(text, &end);
    if (end != text && !*end && isfinite(*value) && *value >= 0) return TESS_OK;
    return USAGE("'%s' is not a number from 0 up", text);
}

static tess_status parse_format(const char *text, void *field) {
    tess_writer_opts *writer = field;
    tess_format *format = &writer->format;
    writer->adapter = strcmp(text, "peft") == 0;
    if (writer->adapter) text = "safetensors";
    for (*format = TESS_FORMAT_SHARDED; *format <= TESS_FORMAT_SAFETENSORS; ++*format) {
        if (strcmp(text, tess_format_name(*format)) == 0) return TESS_OK;
    }
    *format = TESS_FORMAT_DCP;
    if (strcmp(text, tess_format_name(*format)) == 0) return TESS_OK;
    return USAGE("'%s' is not sharded, full, safetensors, dcp or peft", text);
}

tess_status parse_float_dtype(const char *text, tess_dtype *dtype) {
    static const char *const torch_names[][2] = {{"float32", "f32"}, {"bfloat16", "bf16"},
                                                 {"float16", "f16"}, {"float64", "f64"},
                                                 {"fp32", "f32"},    {"fp16", "f16"}};
    for (size_t i = 0; i < COUNT_OF(torch_names); i++) {
        if (strcmp(text, torch_names[i][0]) == 0) text = torch_names[i][1];
    }
    if (tess_dtype_parse(text, dtype) == TESS_OK && tess_dtype_is_float(*dtype)) return TESS_OK;
    return USAGE("'%s' is not f32, bf16, f16, f64, f8_e4m3 or f8_e5m2", text);
}

static tess_status parse_dtype(const char *text, void *all) {
    options *opts = all;
    opts->source_dtype = strcmp(text, "source") == 0;
    return opts->source_dtype ? TESS_OK : parse_float_dtype(text, &opts->dtype);
}

static tess_status parse_mesh(const char *text, void *all) {
    options *opts = all;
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

static tess_status add_filter(options *opts, filter_kind kind, const char *text) {
    opts->filters[opts->filter_count++] = (filter){.kind = kind, .text = text};
    return TESS_OK;
}

static tess_status add_only(const char *text, void *all) {
    return add_filter(all, ONLY, text);
}

static tess_status add_include(const char *text, void *all) {
    return add_filter(all, INCLUDE, text);
}

static tess_status add_exclude(const char *text, void *all) {
    return add_filter(all, EXCLUDE, text);
}

static tess_status add_rename(const char *text, void *all) {
    return strchr(text, '=') ? add_filter(all, RENAME, text) : USAGE("'%s' is not OLD=NEW", text);
}

static tess_status add_split(const char *text, void *all) {
    fusion unused;
    TRY(fusion_parse(SPLIT, text, &unused));
    return add_filter(all, SPLIT, text);
}

static tess_status add_join(const char *text, void *all) {
    fusion unused;
    TRY(fusion_parse(JOIN, text, &unused));
    return add_filter(all, JOIN, text);
}

static tess_status add_transpose(const char *text, void *all) {
    return add_filter(all, TRANSPOSE, text);
}

#define FOR(name) (1U << (name))
#define READERS (FOR(INSPECT) | FOR(VERIFY) | FOR(DIFF) | FOR(CONVERT))
#define AT(field) offsetof(options, field)
#define ALL 0 /* the offset for a parser that takes all the options */

// clang-format off
static const flag flags[] = {
    {"json", SWITCH, AT(json), "", NULL, NULL, READERS & ~FOR(CONVERT)},
    {"to", CUSTOM, AT(writer), "FORMAT", NULL, NULL, FOR(CONVERT), parse_format},
    {.name = "All commands but index"},
    {"only", CUSTOM, ALL, "GROUP", NULL, "keep the names under GROUP/, such as model",
     READERS, add_only},
    {"include", CUSTOM, ALL, "PATTERN", NULL, "keep the names that match; may be repeated",
     READERS, add_include},
    {"exclude", CUSTOM, ALL, "PATTERN", NULL, "leave out the names that match; may be repeated",
     READERS, add_exclude},
    {"max-memory", CUSTOM, AT(max_memory_bytes), "SIZE", "256MiB", "for the whole process",
     READERS, parse_size},
    {"no-checksums", SWITCH, AT(skip_checksums), "", NULL,
     "read damaged payload as it is (not for verify)", READERS & ~FOR(VERIFY)},
    {"quiet", SWITCH, AT(quiet), "", NULL, "no progress, and no summary of a conversion", READERS},
    {.name = "inspect"},
    {"stats", SWITCH, AT(stats), "", NULL, "minimum, maximum, and counts of NaNs and infinities",
     FOR(INSPECT)},
    {"digest", SWITCH, AT(digest), "", NULL, "a hash of all tensors that no mesh or format changes",
     FOR(INSPECT)},
    {"shards", TEXT, AT(shards), "NAME", NULL, "draw how this tensor is stored", FOR(INSPECT)},
    {.name = "diff (bit for bit without a tolerance)"},
    {"atol", CUSTOM, AT(atol), "X", NULL, "accept |a - b| <= atol + rtol * |b|, and differing types",
     FOR(DIFF), parse_tolerance},
    {"rtol", CUSTOM, AT(rtol), "X", NULL, "the same", FOR(DIFF), parse_tolerance},
    {"ignore-values", SWITCH, AT(ignore_values), "", NULL, "compare tensors only", FOR(DIFF)},
    {.name = "convert"},
    {"dtype", CUSTOM, ALL, "TYPE|source", NULL,
     "cast floats: f32, bf16, f16, f64, f8_e4m3, f8_e5m2, or as in --config",
     FOR(CONVERT), parse_dtype},
    {"rename", CUSTOM, ALL, "OLD=NEW", NULL,
     "replace a prefix of the names; *OLD=NEW and _wrapper.= apply anywhere", FOR(CONVERT), add_rename},
    {"split", CUSTOM, ALL, "RULE", NULL, "such as qkv_proj=q_proj:4,k_proj,v_proj[@DIM[/GROUPS]]",
     FOR(CONVERT), add_split},
    {"join", CUSTOM, ALL, "RULE", NULL, "such as gate_proj,up_proj=gate_up_proj[@DIM[/GROUPS]]",
     FOR(CONVERT), add_join},
    {"transpose", CUSTOM, ALL, "PATTERN", NULL, "swap the last two dimensions of what matches",
     FOR(CONVERT), add_transpose},
    {"merge", TEXT, AT(merge), "ADAPTERS", NULL,
     "add LoRA adapters, from a checkpoint or a PEFT folder, to the weights", FOR(CONVERT)},
    {"config", TEXT, AT(config), "DIR", NULL,
     "take config.json, the tokenizer and other side files from this folder", FOR(CONVERT)},
    {"max-file-size", CUSTOM, AT(writer.max_file_bytes), "SIZE", NULL,
     "of each file in a Hugging Face or DCP folder [5GB]", FOR(CONVERT), parse_size},
    {"mesh", CUSTOM, ALL, "dp=2,tp=2", NULL, "pre-split a sharded checkpoint for this mesh",
     FOR(CONVERT), parse_mesh},
    {"plan", TEXT, AT(plan), "FILE", NULL,
     "JSON: {\"*.o_proj.weight\": {\"tp\": 1, \"dp\": 0}, \"*\": {\"dp\": 0}}", FOR(CONVERT)},
    {"force", SWITCH, AT(force), "", NULL, "replace a checkpoint at DST", FOR(CONVERT)},
    {"no-sync", SWITCH, AT(no_sync), "", NULL, "do not wait for the disk; not with --force",
     FOR(CONVERT)},
};
// clang-format on

void print_help(void) {
    puts("usage: tessera inspect CKPT [--stats] [--shards NAME] [--json]\n"
         "       tessera verify CKPT [--json]\n"
         "       tessera diff A B [--atol X] [--rtol X] [--ignore-values] [--json]\n"
         "       tessera convert SRC DST --to sharded|full|safetensors|dcp|peft [options]\n"
         "       tessera index CKPT\n"
         "\n"
         "  inspect  lists tensors, small values and the saved mesh\n"
         "  verify   checks checksums and coverage, and lists every damaged tensor\n"
         "  diff     compares two checkpoints of any formats and meshes\n"
         "  convert  writes another format; a DST ending in .safetensors is one file\n"
         "  index    adds the virtual datasets that a very large save left out\n"
         "\n"
         "Reads Tessera's sharded and full HDF5, plain HDF5, safetensors files, Hugging Face\n"
         "folders, torch.save files and PyTorch DCP folders, native or safetensors.");
    flags_print_help(flags, COUNT_OF(flags), stdout);
    puts("\nExit status: 0 success, 1 failure or difference, 2 wrong usage.");
}

#define NO_FORMAT ((tess_format)INT32_MAX)

static tess_status finish(options *opts) {
    opts->tolerant = opts->atol >= 0 || opts->rtol >= 0;
    opts->atol = fmax(opts->atol, 0);
    opts->rtol = fmax(opts->rtol, 0);
    tess_writer_opts *writer = &opts->writer;
    writer->overwrite = opts->force;
    writer->skip_sync = opts->no_sync;
    if (opts->command != CONVERT) return TESS_OK;
    if (opts->no_sync && opts->force) {
        return USAGE("--no-sync with --force could lose both the old and the new checkpoint");
    }
    if (writer->format == NO_FORMAT)
        return USAGE("convert needs --to sharded, full, safetensors, dcp or peft");
    if (writer->adapter && (opts->merge || writer->max_file_bytes))
        return USAGE("--to peft takes neither --merge nor --max-file-size");
    if (opts->plan && !writer->mesh.ndim) return USAGE("--plan needs --mesh");
    if (writer->mesh.ndim && writer->format != TESS_FORMAT_SHARDED)
        return USAGE("--mesh needs --to sharded");
    if (writer->max_file_bytes && !writes_hugging_face_folder(opts) &&
        writer->format != TESS_FORMAT_DCP) {
        return USAGE("--max-file-size needs --to safetensors and a folder as DST, or --to dcp");
    }
    return TESS_OK;
}

bool writes_hugging_face_folder(const options *opts) {
    const char *extension = strrchr(opts->paths[1], '.');
    return opts->writer.format == TESS_FORMAT_SAFETENSORS &&
           !(extension && strcmp(extension, ".safetensors") == 0);
}

tess_status options_parse(int argc, char **argv, options *opts) {
    *opts = (options){.atol = -1, .rtol = -1, .writer = TESS_WRITER_OPTS(.format = NO_FORMAT)};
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
    command_line line = {flags, COUNT_OF(flags), argv[1], FOR(opts->command), opts->paths, wanted};
    TRY(flags_parse(&line, argv + 2, opts));
    if (line.operand_count == wanted) return finish(opts);
    return USAGE("%s takes %s, not %d", argv[1], format_count(wanted, "path").text,
                 line.operand_count);
}

void options_clear(options *opts) {
    free(opts->filters);
    for (int axis = 0; axis < TESS_MAX_AXES; axis++) free(opts->axis_names[axis]);
}
