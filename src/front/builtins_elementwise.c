/* The functions that work element by element, and conversions. */
#include "front/builtins.h"

#include <math.h>

static const Item *call_unary(Checker *checker, const Call *call) {
    return apply_unary(checker, call->code, call->arguments[0]);
}

static const Item *call_binary(Checker *checker, const Call *call) {
    return apply_binary(checker, call->code, call->arguments[0], call->arguments[1]);
}

static const Item *call_where(Checker *checker, const Call *call) {
    return apply_select(checker, call->arguments[0], call->arguments[1], call->arguments[2]);
}

static const Item *call_clip(Checker *checker, const Call *call) {
    const Item *x = as_number(checker, call->arguments[0]);
    const Item *low = call->arguments[1], *high = call->arguments[2];
    /* A plain x must meet a typed bound before a plain one makes it an i64. */
    if (low && high && is_plain(x) && is_numeric(high) && !is_plain(high))
        x = convert_number(checker, x, promote_numbers(checker, 2, (const Item *[]){x, high}));
    x = low ? apply_binary(checker, OP_MAXIMUM, x, low) : x;
    return high ? apply_binary(checker, OP_MINIMUM, x, high) : x;
}

static const Item *call_isnan(Checker *checker, const Call *call) {
    const Item *x = as_number(checker, call->arguments[0]);
    return apply_binary(checker, OP_NOT_EQUAL, x, x);
}

static const Item *call_isinf(Checker *checker, const Call *call) {
    const Item *infinity = constant_item(checker, (NumberType){TYPE_F64, LITERAL},
                                         bits_from_double(INFINITY, TYPE_F64));
    return apply_binary(checker, OP_EQUAL, apply_unary(checker, OP_ABS, call->arguments[0]),
                        infinity);
}

static const Item *call_extreme(Checker *checker, const Call *call) {
    const Item *values = call->arguments[0];
    const char *name = call->code == OP_MINIMUM ? "min" : "max";
    bool scalars = values->count >= 2;
    for (int i = 0; i < values->count; i++)
        scalars &= is_scalar_item(values->parts[i]);
    if (!scalars)
        REFUSE(
            checker,
            FORMAT(checker, "on tiles write %simum(a, b), or reduce with x.%s(axis)", name, name),
            "%s takes two or more scalars", name);
    const Item *extreme = values->parts[0];
    for (int i = 1; i < values->count; i++)
        extreme = apply_binary(checker, call->code, extreme, values->parts[i]);
    return extreme;
}

static const Item *call_cdiv(Checker *checker, const Call *call) {
    if (!is_scalar_item(call->arguments[0]) || !is_scalar_item(call->arguments[1]))
        REFUSE(checker, "on tiles write -(-a // b)", "cdiv takes two integer scalars");
    return call_binary(checker, call);
}

static const Item *call_astype(Checker *checker, const Call *call) {
    const Item *x = as_number(checker, call->arguments[0]);
    return convert_number(checker, x, typed(as_type(checker, call->arguments[1])));
}

static const Item *call_view(Checker *checker, const Call *call) {
    const Item *x = as_typed(checker, call->arguments[0]);
    if (call->arguments[1]->kind != ITEM_TYPE)
        REFUSE(checker, "change the axes with x.reshape(...)", "view takes an element type");
    ElementType from = x->type.element, to = call->arguments[1]->type.element;
    if (element_bytes(from) != element_bytes(to))
        REFUSE(checker, "x.astype(t) converts the value",
               "cannot view %s as %s: their widths differ", element_name(from), element_name(to));
    if (from == to || from == TYPE_BOOL || to == TYPE_BOOL)
        return convert_number(checker, x, typed(to));
    Bits bits;
    if (is_known_scalar(x) && fold_constants(OP_BITCAST, x->type, to, &x->bits, &bits))
        return constant_item(checker, typed(to), bits);
    Value *value = number_value(checker, x);
    return value_item(checker, build_value(&checker->builder, OP_BITCAST, to, x->shape, 1, &value),
                      TYPED);
}

const Builtin scale_builtin = {"_scale", {"x", "n"}, call_binary, OP_SCALE};

const Builtin elementwise_builtins[] = {
    {"where", {"condition", "x", "y"}, call_where, 0},
    {"minimum", {"a", "b"}, call_binary, OP_MINIMUM},
    {"maximum", {"a", "b"}, call_binary, OP_MAXIMUM},
    {"clip", {"x", "~min", "~max"}, call_clip, 0},
    {"min", {"*values"}, call_extreme, OP_MINIMUM},
    {"max", {"*values"}, call_extreme, OP_MAXIMUM},
    {"cdiv", {"a", "b"}, call_cdiv, OP_CEIL_DIVIDE},
    {"abs", {"x"}, call_unary, OP_ABS},
    {"floor", {"x"}, call_unary, OP_FLOOR},
    {"ceil", {"x"}, call_unary, OP_CEIL},
    {"trunc", {"x"}, call_unary, OP_TRUNC},
    {"round", {"x"}, call_unary, OP_ROUND},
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
    {".astype", {"x", "dtype"}, call_astype, 0},
    {".view", {"x", "dtype"}, call_view, 0},
    {0},
};
