/* --split WHOLE=PART[:SHARE],...[@DIM[/GROUPS]] and --join PART,...=WHOLE[@DIM[/GROUPS]] */
#include "tool.h"

enum { MAX_STARS = 3 };

static int count_stars(const char *pattern) {
    int count = 0;
    for (; *pattern; pattern++) count += *pattern == '*';
    return count;
}

/* Cuts "<mark><number>" off the end of `text`, if it has the mark. False if that is malformed. */
static bool take_number(char *text, char mark, int64_t least, int64_t most, int64_t *number) {
    char *at = text ? strchr(text, mark) : NULL, *end = NULL;
    if (!at) return true;
    *at++ = 0;
    *number = strtoll(at, &end, 10);
    return end != at && !*end && *number >= least && *number <= most;
}

static bool parse(filter_kind kind, fusion *f) {
    int64_t dim = 0;
    if (!take_number(strchr(f->text, '@'), '/', 1, 1 << 16, &f->groups) ||
        !take_number(f->text, '@', -TESS_MAX_DIMS, TESS_MAX_DIMS - 1, &dim)) {
        return false;
    }
    f->dim = (int)dim;
    char *after = f->text, *before = strsep(&after, "="), *parts = kind == SPLIT ? after : before;
    f->whole = kind == SPLIT ? before : after;
    if (!after || strchr(after, '=') || !*f->whole || count_stars(f->whole) > MAX_STARS)
        return false;
    for (char *part; (part = strsep(&parts, ",")); f->count++) {
        if (f->count == MAX_PARTS) return false;
        f->parts[f->count] = part;
        f->shares[f->count] = 1;
        if (kind == SPLIT && !take_number(part, ':', 1, INT32_MAX, &f->shares[f->count]))
            return false;
        if (!*part || count_stars(part) != count_stars(f->whole)) return false;
    }
    return f->count > 1;
}

tess_status fusion_parse(filter_kind kind, const char *text, fusion *f) {
    *f = (fusion){.groups = 1};
    if (strlen(text) < sizeof f->text) {
        memcpy(f->text, text, strlen(text));
        if (parse(kind, f)) return TESS_OK;
    }
    return FAIL(TESS_ERR_ARGUMENT,
                "'%s' is not a rule such as %s, with any @DIM or @DIM/GROUPS last", text,
                kind == SPLIT ? "qkv=q:4,k,v" : "q,k,v=qkv");
}

typedef struct span {
    const char *begin, *end;
} span;

static bool is_separator(char c) {
    return c == '.' || c == '/';
}

/* Where a match of `pattern` at `name` ends, or NULL. A star takes as little as it can. */
static const char *match(const char *pattern, const char *name, span *stars) {
    char last = 0;
    for (; *pattern && *pattern != '*'; pattern++, name++) {
        if (*name != *pattern) return NULL;
        last = *name;
    }
    if (!*pattern) return !*name || is_separator(*name) || is_separator(last) ? name : NULL;
    for (*stars = (span){name, name};; stars->end++) {
        const char *end = match(pattern + 1, stars->end, stars + 1);
        if (end || !*stars->end) return end;
    }
}

static void append(name_text *out, const char *begin, const char *end) {
    const size_t used = strlen(out->text);
    snprintf(out->text + used, sizeof out->text - used, "%.*s", (int)(end - begin), begin);
}

bool substitute(const char *name, const char *from, const char *to, name_text *out) {
    span stars[MAX_STARS] = {{0}};
    for (const char *at = name; *at && (at == name || *from != '*'); at++) {
        const bool begins = at == name || is_separator(at[-1]) || is_separator(*from);
        const char *end = begins ? match(from, at, stars) : NULL;
        if (!end) continue;
        *out->text = 0;
        append(out, name, at);
        for (const span *star = stars; *to; to++) {
            const span part = *to == '*' ? *star++ : (span){to, to + 1};
            append(out, part.begin, part.end);
        }
        append(out, end, end + strlen(end));
        return true;
    }
    return false;
}
