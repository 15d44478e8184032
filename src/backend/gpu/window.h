// The body of the window kernel. `window/job.rs` describes the folds, and `window/table.rs` the tables.
#define STARTS read0
#define TAPS read1
#define WEIGHT LOAD2
#define SOURCE LOAD3
#define PARTNER LOAD4
#define BIAS LOAD5

const uint index = group * members + member;
if (index >= args.rows * args.columns) return;
const uint channels = args.columns, depth = args.dims[0], height = args.dims[1], width = args.dims[2];
const uint pixel = index / channels, channel = index - pixel * channels;
const uint line = pixel / width, plane = line / height, sample_index = plane / depth;
// The three axes' rows follow one another in the table.
const uint row_d = plane - sample_index * depth;
const uint row_h = depth + line - plane * height;
const uint row_w = depth + height + pixel - line * width;
const uint first_source = sample_index * args.dims[3];
const uint first_partner = sample_index * args.dims[4];
const uint first_w = STARTS[row_w], end_w = STARTS[row_w + 1u];

#if defined(FOLD_Max) || defined(FOLD_MaxWithIndex)
real total = from_bits(0xff800000u);
real choice = -1.0f;
#elif defined(FOLD_Depthwise)
real total = BIAS(channel);
#else
real total = 0.0f;
#endif

for (uint d = STARTS[row_d]; d < STARTS[row_d + 1u]; d++) {
    for (uint h = STARTS[row_h]; h < STARTS[row_h + 1u]; h++) {
        const uint outer_source = first_source + TAPS[2u * d] + TAPS[2u * h];
        const uint outer_number = TAPS[2u * d + 1u] + TAPS[2u * h + 1u];
        for (uint start = first_w; start < end_w; start += TERMS_IN_A_BLOCK) {
            real sum = 0.0f;
            for (uint w = start; w < end_w && w - start < TERMS_IN_A_BLOCK; w++) {
                const uint at = (outer_source + TAPS[2u * w]) * channels + channel;
                const uint number = outer_number + TAPS[2u * w + 1u];
                const real value = SOURCE(at);
#if defined(FOLD_WeightedSum)
                sum = fma(value, WEIGHT(w), sum);
#elif defined(FOLD_Depthwise)
                sum = fma(value, PARTNER((first_partner + number) * channels + channel), sum);
#elif defined(FOLD_MaxBackward)
                if (PARTNER(at) == (real)number) sum += value;
#elif defined(FOLD_Chosen)
                if (PARTNER(index) == (real)number) sum += value;
#else
                if (value > total || isnan(value) || choice < 0.0f) {
                    total = value;
                    choice = (real)number;
                }
#endif
            }
#if defined(FOLD_WeightedSum)
            total = fma(sum, WEIGHT(d) * WEIGHT(h), total);
#elif defined(FOLD_Depthwise) || defined(FOLD_MaxBackward) || defined(FOLD_Chosen)
            total += sum;
#endif
        }
    }
}

STORE0(index, total);
#if defined(FOLD_MaxWithIndex)
STORE1(index, choice);
#endif
