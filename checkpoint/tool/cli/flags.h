/* The command-line parser of `tessera` and `tessera-llama`. One table gives a program's flags,
 * their defaults and its help. Unlike getopt_long it takes no abbreviations, which a new flag would
 * break, and does not take a flag for the value of the one before it. */
#ifndef TESSERA_CLI_FLAGS_H
#define TESSERA_CLI_FLAGS_H

#include <stdio.h>
#include <tessera/base.h>

typedef enum flag_kind {
    HEADING,    /* only in the help */
    SWITCH,     /* bool */
    TEXT,       /* const char *, into argv */
    CHOICE,     /* int */
    WHOLE,      /* int64_t, from 0 to INT32_MAX */
    POSITIVE,   /* the same from 1 */
    LONG_WHOLE, /* int64_t, from 0 */
    REAL,       /* double, finite and from 0 */
    CUSTOM      /* whatever `parse` sets */
} flag_kind;

typedef struct flag {
    const char *name;
    flag_kind kind;
    size_t offset;        /* of its field in the program's options */
    const char *value;    /* as the help shows it; for a CHOICE, the words in the enum's order */
    const char *fallback; /* the default, as it would be typed */
    const char *help;     /* NULL: not listed */
    unsigned commands;    /* a bit for each command that has it, in a program with commands */
    tess_status (*parse)(const char *text, void *field);
} flag;

typedef struct command_line {
    const flag *flags;
    size_t flag_count;
    /* In a program with commands: the one that was named, and room for its other words. */
    const char *command;
    unsigned command_bit;
    const char **operands;
    int operand_room, operand_count; /* all are counted, also those that there is no room for */
} command_line;

/* Sets the defaults in `options`, and then the flags among `words`, which ends with NULL. Each is
 * "--name", "--name value" or "--name=value". A failure is wrong usage. */
tess_status flags_parse(command_line *line, char **words, void *options);

void flags_print_help(const flag *flags, size_t count, FILE *out);

#endif
