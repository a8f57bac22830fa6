#include "front/lexer.h"

#include "base/list.h"
#include "base/text.h"
#include "front/bounds.h"

#include <string.h>

/* An indent measured with tabs of 8 and of 1. As in Python, the two must agree on its order. */
typedef struct {
    int wide, narrow;
} Indent;

typedef struct {
    Context *context;
    const char *at, *end;
    Position position;
    LIST(Token) tokens;
    LIST(Indent) indents;
    LIST(Token) brackets; /* those still open */
    bool in_assert;       /* whose message is only ever quoted, so any string will do */
} Lexer;

static const char *const keywords[] = {
    "None",  "and",    "as",   "assert", "async",  "await",    "break", "class", "continue",
    "def",   "del",    "elif", "else",   "except", "finally",  "for",   "from",  "global",
    "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",   "or",    "pass",
    "raise", "return", "try",  "while",  "with",   "yield",
};

/* The longest first. */
static const char *const marks[] = {
    "**=", "//=", "<<=", ">>=", "...", "**", "//", "<<", ">>", "<=", ">=", "==", "!=",
    "->",  "+=",  "-=",  "*=",  "/=",  "%=", "@=", "&=", "|=", "^=", ":=", "&&", "||",
    "(",   ")",   "[",   "]",   "{",   "}",  ",",  ":",  ".",  ";",  "=",  "+",  "-",
    "*",   "/",   "%",   "@",   "&",   "|",  "^",  "~",  "<",  ">",  "!",
};

int decode_character(const char *bytes, size_t length, uint32_t *character) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    unsigned char first = (unsigned char)bytes[0];
    *character = first;
    if (first < 0x80)
        return 1;
    int width = first >= 0xF8 ? 0 : first >= 0xF0 ? 4 : first >= 0xE0 ? 3 : first >= 0xC0 ? 2 : 0;
    if (!width || length < (size_t)width)
        return 0;
    uint32_t value = first & (0xFFU >> (width + 1));
    for (int i = 1; i < width; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *character = value;
    bool surrogate = value >= 0xD800 && value <= 0xDFFF;
    return value >= least[width] && value <= 0x10FFFF && !surrogate ? width : 0;
}

static bool is_digit(char character) {
    return character >= '0' && character <= '9';
}

/* Beyond ASCII this takes whole scripts, and leaves out the blocks of spaces, punctuation and
 * symbols, which arrive by pasting and look like something else. */
static bool is_letter(uint32_t character) {
    static const uint32_t ranges[][2] = {
        {'A', 'Z'},      {'_', '_'},       {'a', 'z'},       {0xB5, 0xB5},
        {0xC0, 0xD6},    {0xD8, 0xF6},     {0xF8, 0x37D},    {0x37F, 0x5FF},
        {0x620, 0x167F}, {0x1E00, 0x1FFF}, {0x3041, 0x9FFF}, {0xAC00, 0xD7A3},
    };
    for (int i = 0; i < COUNT_OF(ranges); i++)
        if (character >= ranges[i][0] && character <= ranges[i][1])
            return true;
    return false;
}

static size_t word_length(const char *start, const char *end) {
    const char *at = start;
    while (at < end) {
        uint32_t character;
        int width = decode_character(at, (size_t)(end - at), &character);
        if (!width || !(is_letter(character) || (at > start && is_digit(*at))))
            break;
        at += width;
    }
    return (size_t)(at - start);
}

bool is_identifier(const char *text) {
    size_t length = strlen(text);
    return length && length <= MAX_NAME_BYTES && word_length(text, text + length) == length;
}

static void skip(Lexer *lexer, size_t bytes) {
    for (; bytes; bytes--, lexer->at++) {
        if (*lexer->at == '\n')
            lexer->position = (Position){lexer->position.line + 1, 1};
        else if ((*lexer->at & 0xC0) != 0x80)
            lexer->position.column++;
    }
}

static void add_token(Lexer *lexer, TokenKind kind, const char *text, size_t bytes) {
    PUSH(lexer->context, lexer->tokens, ((Token){kind, lexer->position, text}));
    skip(lexer, bytes);
}

static void take_escape(Lexer *lexer, Text *content) {
    char escaped = lexer->at[1];
    const char *meaning = escaped == 'n'             ? "\n"
                          : escaped == 't'           ? "\t"
                          : strchr("\\'\"", escaped) ? lexer->at + 1
                                                     : NULL;
    if (meaning)
        text_append(content, meaning, 1);
    else if (escaped != '\n')
        text_append(content, lexer->at, 2);
    skip(lexer, 2);
}

static void lex_string(Lexer *lexer, size_t prefix) {
    Position start = lexer->position;
    bool formats = memchr(lexer->at, 'f', prefix) || memchr(lexer->at, 'F', prefix);
    if (formats && !lexer->in_assert)
        FAIL_HINT(lexer->context, start, "pass the parts one by one: print(\"x is\", x)",
                  "f-strings are not part of the language");
    skip(lexer, prefix);
    const char *quote = lexer->at;
    size_t quotes = quote[1] == quote[0] && quote[2] == quote[0] ? 3 : 1;
    skip(lexer, quotes);

    Text content = {.context = lexer->context};
    while (strncmp(lexer->at, quote, quotes) != 0) {
        if (!*lexer->at || (*lexer->at == '\n' && quotes == 1))
            FAIL_AT(lexer->context, start, "this string never ends");
        if (*lexer->at == '\\' && lexer->at[1]) {
            take_escape(lexer, &content);
        } else {
            text_append(&content, lexer->at, 1);
            skip(lexer, 1);
        }
    }
    skip(lexer, quotes);
    PUSH(lexer->context, lexer->tokens, ((Token){TOKEN_STRING, start, text_string(&content)}));
}

static void lex_word(Lexer *lexer, size_t length) {
    bool quote_follows = lexer->at[length] == '"' || lexer->at[length] == '\'';
    if (quote_follows && length <= 2 && strspn(lexer->at, "rRuUbBfF") == length) {
        lex_string(lexer, length);
        return;
    }
    if (length > MAX_NAME_BYTES)
        FAIL_AT(lexer->context, lexer->position, "this name is too long; the limit is %d bytes",
                MAX_NAME_BYTES);
    const char *word = copy_string(lexer->context, lexer->at, length);
    TokenKind kind = !strcmp(word, "True") || !strcmp(word, "False") ? TOKEN_NUMBER : TOKEN_NAME;
    for (int i = 0; i < COUNT_OF(keywords); i++)
        if (word[0] == keywords[i][0] && !strcmp(word, keywords[i]))
            kind = TOKEN_MARK;
    lexer->in_assert |= !strcmp(word, "assert");
    add_token(lexer, kind, word, length);
}

/* Takes all that could be meant as one number; read_literal judges it. */
static void lex_number(Lexer *lexer) {
    const char *start = lexer->at, *at = start;
    bool hexadecimal = start[0] == '0' && (start[1] | 0x20) == 'x', point = false;
    for (;; at++) {
        bool sign = (*at == '+' || *at == '-') && (at[-1] | 0x20) == 'e' && !hexadecimal;
        if (*at == '.' && !point)
            point = true;
        else if (!sign && !is_digit(*at) && !(*at > 0 && *at < 127 && is_letter((uint32_t)*at)))
            break;
    }
    size_t length = (size_t)(at - start);
    add_token(lexer, TOKEN_NUMBER, copy_string(lexer->context, start, length), length);
}

static void track_bracket(Lexer *lexer, const char *mark) {
    static const char opening[] = "([{", closing[] = ")]}";
    if (strchr(opening, mark[0]))
        PUSH(lexer->context, lexer->brackets, ((Token){TOKEN_MARK, lexer->position, mark}));
    const char *closes = strchr(closing, mark[0]);
    if (!closes)
        return;
    if (!lexer->brackets.count)
        FAIL_AT(lexer->context, lexer->position, "this '%s' closes nothing", mark);
    Token open = lexer->brackets.items[--lexer->brackets.count];
    if (open.text[0] != opening[closes - closing])
        FAIL_AT(lexer->context, lexer->position, "this '%s' does not match the '%s' at %d:%d", mark,
                open.text, open.position.line, open.position.column);
}

static void lex_mark(Lexer *lexer) {
    for (int i = 0; i < COUNT_OF(marks); i++)
        if (*lexer->at == marks[i][0] && !strncmp(lexer->at, marks[i], strlen(marks[i]))) {
            track_bracket(lexer, marks[i]);
            add_token(lexer, TOKEN_MARK, marks[i], strlen(marks[i]));
            return;
        }
    uint32_t character;
    decode_character(lexer->at, (size_t)(lexer->end - lexer->at), &character);
    if (character > ' ' && character < 127)
        FAIL_HINT(lexer->context, lexer->position,
                  character == '\\' ? "nothing may follow a \\ that continues a line" : NULL,
                  "unexpected character '%c'", (char)character);
    FAIL_HINT(lexer->context, lexer->position, "it may have been pasted in; retype it as ASCII",
              "unexpected character U+%04X", character);
}

static Indent measure_indent(Lexer *lexer) {
    Indent indent = {0, 0};
    for (; *lexer->at && strchr(" \t\f", *lexer->at); skip(lexer, 1)) {
        int wide = *lexer->at == '\t' ? indent.wide / 8 * 8 + 8 : indent.wide + 1;
        indent = *lexer->at == '\f' ? (Indent){0, 0} : (Indent){wide, indent.narrow + 1};
    }
    return indent;
}

/* The first line sets the margin, so that a file may be indented as a whole. */
static void change_indent(Lexer *lexer, Indent indent) {
    if (!lexer->indents.count)
        PUSH(lexer->context, lexer->indents, indent);
    Indent *top = &lexer->indents.items[lexer->indents.count - 1];
    if (indent.wide > top->wide && indent.narrow > top->narrow) {
        PUSH(lexer->context, lexer->indents, indent);
        add_token(lexer, TOKEN_INDENT, "an indent", 0);
        return;
    }
    for (; lexer->indents.count > 1 && indent.wide < top->wide; top--, lexer->indents.count--)
        add_token(lexer, TOKEN_DEDENT, "the end of the block", 0);
    if (indent.wide < top->wide)
        *top = indent;
    if (indent.wide != top->wide || indent.narrow != top->narrow)
        FAIL_HINT(lexer->context, lexer->position,
                  "indent the lines of a block alike, all with spaces or all with tabs",
                  "this indent matches no enclosing block");
}

static void lex_logical_line(Lexer *lexer) {
    while (*lexer->at && (*lexer->at != '\n' || lexer->brackets.count)) {
        const char *at = lexer->at;
        size_t word = word_length(at, lexer->end);
        if (word)
            lex_word(lexer, word);
        else if (strchr(" \t\f\n", *at))
            skip(lexer, 1);
        else if (*at == '#')
            skip(lexer, strcspn(at, "\n"));
        else if (*at == '\\' && at[1] == '\n')
            skip(lexer, 2);
        else if (is_digit(*at) || (*at == '.' && is_digit(at[1])))
            lex_number(lexer);
        else if (*at == '"' || *at == '\'')
            lex_string(lexer, 0);
        else
            lex_mark(lexer);
    }
    if (lexer->brackets.count) {
        Token open = lexer->brackets.items[lexer->brackets.count - 1];
        FAIL_AT(lexer->context, open.position, "this '%s' is never closed", open.text);
    }
    lexer->in_assert = false;
    add_token(lexer, TOKEN_NEWLINE, "the end of the line", 0);
}

const Token *split_tokens(Context *context, const char *text) {
    Lexer lexer = {.context = context, .at = text, .end = text + strlen(text), .position = {1, 1}};
    Position last = lexer.position;
    while (*lexer.at) {
        Indent indent = measure_indent(&lexer);
        if (*lexer.at == '#')
            skip(&lexer, strcspn(lexer.at, "\n"));
        if (*lexer.at && *lexer.at != '\n') {
            change_indent(&lexer, indent);
            lex_logical_line(&lexer);
            last = lexer.position;
        }
        skip(&lexer, *lexer.at == '\n');
    }
    lexer.position = last;
    for (int i = 1; i < lexer.indents.count; i++)
        add_token(&lexer, TOKEN_DEDENT, "the end of the block", 0);
    add_token(&lexer, TOKEN_END, "the end of the file", 0);
    return lexer.tokens.items;
}
