// The body of the kernel that reads a quantised matrix. `quantized/format.rs` lists its parts, and `quantized/job.rs`
// describes the work. `at` numbers an element of the matrix.
const uint columns = args.columns, group_shift = args.settings[0];

#if defined(FORMAT_Affine)
#define CODES_IN_A_WORD (32u / BITS)
#define CODE(at) ((READ0((at) / CODES_IN_A_WORD) >> ((at) % CODES_IN_A_WORD * BITS)) & ((1u << BITS) - 1u))
#define FIND_SCALE(at) const float scale = LOAD1((at) >> group_shift), bias = LOAD2((at) >> group_shift)
#define VALUE(at) ((float)CODE(at) * scale + bias)
#else
#define CODE(at) (((uint)READ0((at) / 2u) >> ((at) % 2u == 0u ? 4u : 0u)) & 15u)
#if defined(FORMAT_DoubleNF4)
#define ABSMAX(block) (LOAD4((uint)READ1(block)) * LOAD3((block) / NESTED_BLOCK_SIZE) + args.options[0])
#else
#define ABSMAX(block) LOAD1(block)
#endif
#define FIND_SCALE(at) const float scale = ABSMAX((at) >> group_shift)
#define VALUE(at) (LOAD2(CODE(at)) * scale)
#endif

#if defined(WORK_Dot)
// Each thread takes runs of elements that share a scale, and neighbouring threads take neighbouring runs.
#define RUN 8u
const uint row = (group * members + member) / THREADS_IN_A_ROW, turn = member % THREADS_IN_A_ROW;
float total = 0.0f;
for (uint column = turn * RUN; row < args.rows && column < columns; column += THREADS_IN_A_ROW * RUN) {
    const uint first = (row * (columns / RUN) + column / RUN) * RUN;
    FIND_SCALE(first);
    #pragma unroll
    for (uint place = 0u; place < RUN; place++) total = fma(VALUE(first + place), VECTOR(column + place), total);
}

SHARED float totals[THREADS];
totals[member] = total;
for (uint reach = THREADS_IN_A_ROW / 2u; reach > 0u; reach /= 2u) {
    BARRIER();
    if (turn < reach) totals[member] += totals[member + reach];
}
if (turn == 0u && row < args.rows) STORE0(row, totals[member] + BIAS(row));

#else
const uint index = group * members + member;
if (index >= args.rows * columns) return;
#if defined(WORK_Lookup)
const int64 id = (int64)IDS(index / columns);
if (id < 0 || id >= (int64)args.settings[2]) {
    STORE0(index, 0.0f);
    return;
}
const uint at = (uint)id * columns + index % columns;
#else
const uint at = args.settings[1] * columns + index;
#endif
FIND_SCALE(at);
STORE0(index, VALUE(at));
#endif
