#include "front/hints.h"

#include "base/text.h"
#include "front/builtins.h"

#include <string.h>

typedef struct {
    const char *names; /* each between spaces */
    const char *hint;
} Habit;

static const Habit marks[] = {
    {" lambda ", "define a helper with `def`, outside the kernel, and pass its name"},
    {" def @ ", "define helpers outside the kernel; they can take tensors, spans and tiles"},
    {" class ", "group values in a tuple, and code in a helper"},
    {" import from ", "the language's own functions need no import"},
    {" try except finally raise ", "no operation fails at run time; check sizes with `assert`"},
    {" global nonlocal ", "return the new value from the helper"},
    {" del ", "remove it: a value's storage is reused after its last use"},
    {" yield ", "return a tuple"},
    {" with async await ", "the statements are assignment, for, while, if, assert and return"},
    {" { ", "there are no dictionaries or sets; use a tuple, or array([...], t)"},
    {" := ", "assign in a statement of its own"},
    {" && ", "write `and` for scalars, and & for tiles"},
    {" || ", "write `or` for scalars, and | for tiles"},
    {" ! ", "write `not` for a scalar, and ~ for a tile"},
    {" = ", "compare with =="},
    {" ** ", "pass each argument by itself"},
    {" else elif ", "indent it as far as its `if`"},
};

static const Habit functions[] = {
    {" float32 float single ", "write f32"},
    {" float64 double ", "write f64"},
    {" float16 half ", "write f16"},
    {" bfloat16 ", "write bf16"},
    {" int8 ", "write i8"},
    {" int16 short ", "write i16"},
    {" int32 ", "write i32"},
    {" int64 int long intp ", "write i64"},
    {" uint8 ", "write u8"},
    {" uint16 ", "write u16"},
    {" uint32 ", "write u32"},
    {" uint64 ", "write u64"},
    {" bool_ int1 ", "write bool"},
    {" true ", "write True"},
    {" false ", "write False"},
    {" newaxis ", "write None"},
    {" Inf infty infinity ", "write inf"},
    {" NaN ", "write nan"},
    {" dot matmul einsum tensordot inner bmm mm ", "write a @ b"},
    {" outer ", "write a[:, None] * b"},
    {" pow power ", "write a ** b"},
    {" square ", "write x * x"},
    {" fabs absolute ", "write abs(x)"},
    {" rint ", "write round(x)"},
    {" fmax ", "write maximum(a, b)"},
    {" fmin ", "write minimum(a, b)"},
    {" amax ", "write x.max(axis)"},
    {" amin ", "write x.min(axis)"},
    {" clamp ", "write clip(x, low, high)"},
    {" relu ", "write maximum(x, 0)"},
    {" tan ", "write sin(x) / cos(x)"},
    {" log10 ", "write log(x) / log(10)"},
    {" sign ", "write where(x > 0, 1, where(x < 0, -1, 0))"},
    {" isfinite ", "write abs(x) < inf"},
    {" softmax ", "write e = exp(x - x.max(-1, keepdims=True)), then e / e.sum(-1, keepdims=True)"},
    {" var std ", "write the variance as ((x - x.mean()) ** 2).mean()"},
    {" divmod ", "write a // b, a % b"},
    {" mod remainder fmod ", "write a % b"},
    {" logical_and ", "write a & b"},
    {" logical_or ", "write a | b"},
    {" logical_not ", "write ~a"},
    {" ones ", "write full(shape, 1, t)"},
    {" ones_like full_like ", "write full(x.shape, v, x.dtype)"},
    {" empty ", "write zeros(shape, t) for a tile, or scratch(shape, t) for a tensor"},
    {" zeros_like empty_like ", "write zeros(x.shape, x.dtype)"},
    {" eye identity ", "write arange(n)[:, None] == arange(n)"},
    {" asarray tensor ", "write array([1, 2], t)"},
    {" cat concat hstack vstack ", "write concatenate((a, b), axis)"},
    {" gather take ", "index with an integer tile, or use take_along_axis(x, indexes, axis)"},
    {" sorted ", "write sort(x)"},
    {" flip reversed ", "write x[::-1], or loop over range(n - 1, -1, -1)"},
    {" expand_dims unsqueeze ", "index with None: x[:, None]"},
    {" squeeze ", "index the axis with 0, or use x.reshape(...)"},
    {" flatten ravel ", "write x.reshape(-1)"},
    {" permute swapaxes trans t ", "write x.T or x.transpose(1, 0)"},
    {" to cast type ", "write x.astype(t); x.dtype is its type"},
    {" cumprod associative_scan accumulate ", "write scan(helper, x, axis)"},
    {" enumerate zip ", "loop over range(n) or unroll(n), and index"},
    {" static_range ", "write unroll(n)"},
    {" prange program_id ", "write `for i in parallel(N)`, or `for n in parallel(tiles(N))`"},
    {" load store ", "index the tensor: x = X[m, n], Y[m, n] = x"},
    {" ceil_div ceildiv ", "write cdiv(a, b)"},
    {" constexpr ", "a parameter with a default and no annotation is a constant: BM=64"},
    {" list tuple ", "write the tuple out: (a, b)"},
};

static const Habit attributes[] = {
    {" size numel ", "write len(x) or x.shape[axis] for an axis, and multiply those for the size"},
    {" ndim dim rank ", "write len(x.shape)"},
    {" copy clone contiguous ", "remove it: tiles are values, so b = a copies"},
    {" item ", "remove it: indexing or reducing every axis gives a scalar"},
    {" fill fill_ zero_ ", "assign: x[:] = v"},
    {" append extend ", "a tuple never changes; make a longer one with t + (x,)"},
    {" start stop index ", "only a span, the variable of a `tiles` loop, has that"},
    {" end ", "write m.stop"},
    {" mT ", "write x.T"},
};

static const Habit keywords[] = {
    {" dim dims axes ", "write axis"},
    {" keepdim keep_dims ", "write keepdims"},
    {" dtype ", "convert with x.astype(t)"},
    {" out ", "assign the result"},
    {" descending reverse ", "sort, then reverse with [..., ::-1]"},
};

static bool lists(const char *names, const char *name) {
    size_t length = strlen(name);
    for (const char *at = names; at[1]; at = strchr(at + 1, ' '))
        if (!strncmp(at + 1, name, length) && at[1 + length] == ' ')
            return true;
    return false;
}

static const char *find_habit(const Habit *habits, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (lists(habits[i].names, name))
            return habits[i].hint;
    return NULL;
}

const char *hint_for_mark(const char *mark) {
    return find_habit(marks, COUNT_OF(marks), mark);
}

const char *hint_for_keyword(const char *name) {
    return find_habit(keywords, COUNT_OF(keywords), name);
}

bool is_foreign_module(const char *name) {
    return lists(" np numpy torch math jnp jax F tl triton scipy ", name);
}

const char *hint_for_name(Context *context, const char *name) {
    if (find_builtin(name, true))
        return format_string(context, "it is a method: write x.%s(...)", name);
    /* A name of one letter is a variable, not a habit. */
    return name[1] ? find_habit(functions, COUNT_OF(functions), name) : NULL;
}

const char *hint_for_attribute(Context *context, const char *name) {
    const char *hint = find_habit(attributes, COUNT_OF(attributes), name);
    if (!hint && find_builtin(name, false))
        return format_string(context, "it is a function: write %s(x, ...)", name);
    return hint ? hint : find_habit(functions, COUNT_OF(functions), name);
}

const char *hint_for_foreign(Context *context, const char *name) {
    if (!strcmp(name, "max") || !strcmp(name, "min"))
        return format_string(context, "write x.%s(axis), or %simum(a, b)", name, name);
    if (is_language_name(name))
        return format_string(context, "write just %s", name);
    const char *hint = hint_for_name(context, name);
    return hint ? hint : "there is no such function: write it as a helper";
}
