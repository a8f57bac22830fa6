/* The functions that work element by element, and conversions. */
#include "front/builtins.h"

#include "front/library.h"

#include <math.h>
#include <string.h>
#include <strings.h>

static const Item *call_unary(Checker *checker, const Call *call) {
    return apply_unary(checker, call->code, as_array(checker, call->arguments[0]));
}

static const Item *call_binary(Checker *checker, const Call *call) {
    const Item *a = as_array(checker, call->arguments[0]);
    return apply_binary(checker, call->code, a, as_array(checker, call->arguments[1]));
}

static const Item *call_where(Checker *checker, const Call *call) {
    if (!call->arguments[1] || !call->arguments[2])
        REFUSE(checker, "select with where(c, a, b); cumsum(c) gives each true element a place",
               "where takes three arguments, since a tile's shape cannot depend on data");
    const Item *numbers[3];
    for (int i = 0; i < COUNT_OF(numbers); i++)
        numbers[i] = as_array(checker, call->arguments[i]);
    return apply_select(checker, numbers[0], numbers[1], numbers[2]);
}

static const Item *call_round(Checker *checker, const Call *call) {
    const Item *arguments[] = {as_array(checker, call->arguments[0]), call->arguments[1]};
    return arguments[1] ? call_in_library(checker, "#round_to", 2, arguments)
                        : apply_unary(checker, OP_ROUND, arguments[0]);
}

/* Marks the operation, so that its gradient can be that of a clip. */
static const Item *apply_bound(Checker *checker, Opcode code, const Item *x, const Item *bound) {
    const Builder *builder = &checker->builder;
    int first = builder->function->op_count;
    x = apply_binary(checker, code, x, bound);
    for (Op *op = builder->before ? builder->before->previous : builder->region->last;
         op && op->id >= first; op = op->previous)
        if (op->code == code && is_float(result_of(op)->type))
            op->combiner = OP_SELECT;
    return x;
}

static const Item *call_clip(Checker *checker, const Call *call) {
    const Item *x = as_array(checker, call->arguments[0]);
    const Item *low = call->arguments[1] ? call->arguments[1] : call->arguments[3];
    const Item *high = call->arguments[2] ? call->arguments[2] : call->arguments[4];
    /* A plain x must meet a typed bound before a plain one makes it an i64. */
    if (low && high && is_plain(x) && is_numeric(high) && !is_plain(high))
        x = convert_number(checker, x, promote_numbers(checker, 2, (const Item *[]){x, high}));
    x = low ? apply_bound(checker, OP_MAXIMUM, x, low) : x;
    return high ? apply_bound(checker, OP_MINIMUM, x, high) : x;
}

static const Item *call_isnan(Checker *checker, const Call *call) {
    const Item *x = as_array(checker, call->arguments[0]);
    return apply_binary(checker, OP_NOT_EQUAL, x, x);
}

static const Item *call_isinf(Checker *checker, const Call *call) {
    const Item *infinity = constant_item(checker, (NumberType){TYPE_F64, LITERAL},
                                         bits_from_double(INFINITY, TYPE_F64));
    return apply_binary(checker, OP_EQUAL, apply_unary(checker, OP_ABS, call->arguments[0]),
                        infinity);
}

static const Item *call_cdiv(Checker *checker, const Call *call) {
    if (!is_scalar_item(call->arguments[0]) || !is_scalar_item(call->arguments[1]))
        REFUSE(checker, "on tiles write -(-a // b)", "cdiv takes two integer scalars");
    return call_binary(checker, call);
}

static const Item *call_astype(Checker *checker, const Call *call) {
    const Item *x = as_array(checker, call->arguments[0]);
    return convert_number(checker, x, typed(as_type(checker, call->arguments[1])));
}

static const Item *call_tf32(Checker *checker, const Call *call) {
    const Item *x = as_array(checker, call->arguments[0]);
    return apply_unary(checker, OP_TF32, convert_number(checker, x, typed(TYPE_F32)));
}

static const Item *call_int(Checker *checker, const Call *call) {
    const Item *x = as_number(checker, call->arguments[0]);
    bool plain = is_plain(x) && is_scalar_item(x);
    const Item *large = large_integer(checker, x);
    return large
               ? large
               : convert_number(checker, x, (NumberType){TYPE_I64, plain ? x->type.typing : TYPED});
}

static const Item *named_float(Checker *checker, const char *text) {
    const char *word = text + (text[0] == '-' || text[0] == '+');
    bool infinite = !strcasecmp(word, "inf") || !strcasecmp(word, "infinity");
    if (!infinite && strcasecmp(word, "nan") != 0)
        REFUSE(checker, "write the number without quotes", "float reads only \"inf\" and \"nan\"");
    double value = copysign(infinite ? INFINITY : NAN, text[0] == '-' ? -1 : 1);
    return constant_item(checker, (NumberType){TYPE_F64, LITERAL},
                         bits_from_double(value, TYPE_F64));
}

/* A Python float never widens what it meets, so this keeps an f32 from becoming an f64. */
static const Item *call_float(Checker *checker, const Call *call) {
    if (call->arguments[0]->kind == ITEM_STRING)
        return named_float(checker, call->arguments[0]->text);
    return call_in_library(checker, "#wide", 1, call->arguments);
}

bool is_python_type(const Item *item, ElementType *type) {
    if (item->kind != ITEM_BUILTIN)
        return false;
    *type = item->builtin->call == call_int ? TYPE_I64 : TYPE_F64;
    return item->builtin->call == call_int || item->builtin->call == call_float;
}

const Item *reinterpreted(Checker *checker, const Item *number, ElementType type) {
    ElementType from = number->type.element;
    if (from == type || from == TYPE_BOOL || type == TYPE_BOOL)
        return convert_number(checker, number, typed(type));
    Bits bits;
    if (is_known_scalar(number) &&
        fold_constants(OP_BITCAST, number->type, type, &number->bits, &bits))
        return constant_item(checker, typed(type), bits);
    Value *value = number_value(checker, number);
    return value_item(
        checker, build_value(&checker->builder, OP_BITCAST, type, number->shape, 1, &value), TYPED);
}

static const Item *call_view(Checker *checker, const Call *call) {
    const Item *x = as_typed(checker, call->arguments[0]);
    if (call->arguments[1]->kind != ITEM_TYPE)
        REFUSE(checker, "change the axes with x.reshape(...)", "view takes an element type");
    ElementType type = as_type(checker, call->arguments[1]);
    if (element_bytes(x->type.element) == element_bytes(type))
        return reinterpreted(checker, x, type);
    return call_in_library(checker, "#view_resized", 2, (const Item *[]){x, call->arguments[1]});
}

const Builtin scale_builtin = {"_scale", {"x", "n"}, call_binary, OP_SCALE};

const Builtin elementwise_builtins[] = {
    {"where", {"condition", "?x", "?y"}, call_where, 0},
    {"minimum", {"a", "b"}, call_binary, OP_MINIMUM},
    {"maximum", {"a", "b"}, call_binary, OP_MAXIMUM},
    {"clip", {"x", "~min", "~max", "~a_min", "~a_max"}, call_clip, 0},
    {"cdiv", {"a", "b"}, call_cdiv, OP_CEIL_DIVIDE},
    {"abs", {"x"}, call_unary, OP_ABS},
    {"floor", {"x"}, call_unary, OP_FLOOR},
    {"ceil", {"x"}, call_unary, OP_CEIL},
    {"trunc", {"x"}, call_unary, OP_TRUNC},
    {"round", {"x", "~decimals"}, call_round, 0},
    {"tf32", {"x"}, call_tf32, OP_TF32},
    {"sqrt", {"x"}, call_unary, OP_SQRT},
    {"rsqrt", {"x"}, call_unary, OP_RSQRT},
    {"exp", {"x"}, call_unary, OP_EXP},
    {"exp2", {"x"}, call_unary, OP_EXP2},
    {"expm1", {"x"}, call_unary, OP_EXPM1},
    {"log", {"x"}, call_unary, OP_LOG},
    {"log2", {"x"}, call_unary, OP_LOG2},
    {"log1p", {"x"}, call_unary, OP_LOG1P},
    {"sin", {"x"}, call_unary, OP_SIN},
    {"cos", {"x"}, call_unary, OP_COS},
    {"tanh", {"x"}, call_unary, OP_TANH},
    {"sigmoid", {"x"}, call_unary, OP_SIGMOID},
    {"erf", {"x"}, call_unary, OP_ERF},
    {"isnan", {"x"}, call_isnan, 0},
    {"isinf", {"x"}, call_isinf, 0},
    {"int", {"number"}, call_int, 0},
    {"float", {"number"}, call_float, 0},
    {".astype", {"x", "dtype", "?copy"}, call_astype, 0},
    {".view", {"x", "dtype"}, call_view, 0},
    {0},
};
