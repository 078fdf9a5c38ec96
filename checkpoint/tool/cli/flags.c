#include "flags.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define USAGE(...) (tess_error_set(TESS_ERR_ARGUMENT, __VA_ARGS__), TESS_ERR_ARGUMENT)

static bool is_word(const char *word, const char *text, size_t length) {
    return strlen(word) == length && strncmp(word, text, length) == 0;
}

static tess_status parse_choice(const flag *f, const char *text, int *out) {
    const char *word = f->value;
    for (int index = 0; *word; index++) {
        const size_t length = strcspn(word, "|");
        if (is_word(text, word, length)) {
            *out = index;
            return TESS_OK;
        }
        word += length + (word[length] == '|');
    }
    return USAGE("--%s takes %s, not '%s'", f->name, f->value, text);
}

static tess_status parse_integer(const flag *f, const char *text, int64_t *out) {
    const long long least = f->kind == POSITIVE;
    const long long most = f->kind == LONG_WHOLE ? INT64_MAX : INT32_MAX;
    char *end = NULL;
    errno = 0;
    *out = strtoll(text, &end, 10);
    if (end != text && !*end && !errno && *out >= least && *out <= most) return TESS_OK;
    return USAGE("--%s takes a whole number from %lld to %lld, not '%s'", f->name, least, most,
                 text);
}

static tess_status parse_real(const flag *f, const char *text, double *out) {
    char *end = NULL;
    *out = strtod(text, &end);
    if (end != text && !*end && isfinite(*out) && *out >= 0) return TESS_OK;
    return USAGE("--%s takes a number that is 0 or more, not '%s'", f->name, text);
}

static tess_status set_flag(const flag *f, const char *text, void *options) {
    void *field = (char *)options + f->offset;
    switch (f->kind) {
    case CHOICE: return parse_choice(f, text, field);
    case REAL: return parse_real(f, text, field);
    case CUSTOM: return tess_error_wrap(f->parse(text, field), "--%s", f->name);
    case TEXT:
        *(const char **)field = text;
        return *text ? TESS_OK : USAGE("--%s is empty", f->name);
    case SWITCH:
        *(bool *)field = true;
        return text ? USAGE("--%s takes no value", f->name) : TESS_OK;
    default: return parse_integer(f, text, field);
    }
}

/* The flag that `word` names, as "--name" or "--name=value". */
static const flag *find_flag(const command_line *line, const char *word) {
    if (strcmp(word, "-h") == 0) word = "--help";
    if (strncmp(word, "--", 2) != 0) return NULL;
    for (const flag *f = line->flags; f < line->flags + line->flag_count; f++) {
        if (f->kind == HEADING || (line->command && !(f->commands & line->command_bit))) continue;
        if (is_word(f->name, word + 2, strcspn(word + 2, "="))) return f;
    }
    return NULL;
}

/* Takes the flag at **at, and moves on to its value if that is the next word. */
static tess_status take_flag(const command_line *line, char ***at, void *options) {
    const char *word = **at, *next = (*at)[1];
    const flag *f = find_flag(line, word);
    if (!f && !line->command) return USAGE("unknown option '%s'", word);
    if (!f) return USAGE("%s has no option %.*s", line->command, (int)strcspn(word, "="), word);
    const char *equals = strchr(word, '='), *text = equals ? equals + 1 : NULL;
    if (f->kind == SWITCH) return set_flag(f, text, options);
    if (!text && next && !find_flag(line, next)) text = *++*at;
    if (!text || (!*text && line->command))
        return USAGE("--%s needs a value: %s", f->name, f->value);
    return set_flag(f, text, options);
}

tess_status flags_parse(command_line *line, char **words, void *options) {
    tess_status status = TESS_OK;
    for (size_t i = 0; i < line->flag_count && status == TESS_OK; i++) {
        const flag *f = &line->flags[i];
        if (f->fallback) status = set_flag(f, f->fallback, options);
    }
    for (bool only_operands = false; *words && status == TESS_OK; words++) {
        if (line->command && (only_operands || **words != '-')) {
            if (line->operand_count < line->operand_room)
                line->operands[line->operand_count] = *words;
            line->operand_count++;
        } else if (line->command && strcmp(*words, "--") == 0) {
            only_operands = true;
        } else {
            status = take_flag(line, &words, options);
        }
    }
    return status;
}

void flags_print_help(const flag *flags, size_t count, FILE *out) {
    enum { HELP_COLUMN = 28 };
    for (const flag *f = flags; f < flags + count; f++) {
        if (f->kind == HEADING) fprintf(out, "\n%s:\n", f->name);
        if (!f->help) continue;
        int column = fprintf(out, "  --%s %s", f->name, f->value);
        if (column >= HELP_COLUMN) column = fprintf(out, "\n") - 1;
        fprintf(out, "%*s%s", HELP_COLUMN - column, "", f->help);
        if (f->fallback) fprintf(out, " [%s]", f->fallback);
        fputc('\n', out);
    }
}
