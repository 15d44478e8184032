// The body of a line kernel. `lines/job.rs` describes the walks, and the order of their operands.
const uint index = group * members + member, length = args.columns;

#if TAKES_WHOLE_LINES
if (index >= args.rows) return;
const uint row = index;
#else
if (index >= args.rows * length) return;
// Neighbouring threads write neighbours in memory.
const uint neighbours = args.settings[0] != 0u ? args.dims[args.rank - 1u] : 1u;
const uint slice = index / neighbours, position = slice % length;
const uint row = slice / length * neighbours + index % neighbours;
#endif
FIND_ROW_STARTS

#define IS_NAMED(id) (id >= 0 && id < (int64)args.settings[1] && id != (int64)args.settings[3])
#define ELEMENT(id) TABLE[start2 + (uint)id * args.settings[2]]

#if defined(WALK_Read)
const int64 id = AT0(position);
if (IS_NAMED(id)) AT1(position) = ELEMENT(id);
else AT1(position) = 0;

#elif defined(WALK_Add) || defined(WALK_Replace)
for (uint position = 0u; position < length; position++) {
    const int64 id = AT0(position);
#if defined(WALK_Add)
    if (IS_NAMED(id)) ELEMENT(id) += AT1(position);
#else
    if (IS_NAMED(id)) ELEMENT(id) = AT1(position);
#endif
}

#elif defined(WALK_Take)
for (uint position = length; position-- > 0u; ) {
    const int64 id = AT0(position);
    if (IS_NAMED(id)) {
        AT1(position) = ELEMENT(id);
        ELEMENT(id) = 0;
    } else {
        AT1(position) = 0;
    }
}

#elif defined(WALK_Reverse)
AT1(position) = AT0(length - 1u - position);

#elif defined(WALK_Scan)
// Kahan's summation, since Metal has no doubles.
real total = 0.0f, excess = 0.0f;
for (uint count = 0u; count < length; count++) {
    const uint position = args.settings[1] != 0u ? length - 1u - count : count;
    const real term = LOAD(AT0(position)) - excess;
    const real sum = total + term;
    excess = fabs(sum) < from_bits(0x7f800000u) ? (sum - total) - term : 0.0f;
    total = sum;
    AT1(position) = STORE(total);
}

#elif defined(WALK_Sort)
// An element's rank in the merged run is the number of elements before it, which a search of each run counts.
#if defined(AT2)
#define EARLIER(at) AT1(at)
#define ORDER(at) AT2(at)
#else
#define EARLIER(at) (at)
#define ORDER(at) AT1(at)
#endif
const bool is_descending = args.settings[1] != 0u;
const uint run = args.settings[2], kept = args.settings[3];
const uint own = EARLIER(position);
const real own_key = LOAD(AT0(own));
const uint first = position / run / MERGED_RUNS * MERGED_RUNS * run;
uint rank = first;
for (uint count = 0u, begin = first; count < MERGED_RUNS && begin < length; count++, begin += run) {
    uint low = begin, high = length - begin < run ? length : begin + run;
    while (low < high) {
        const uint middle = low + (high - low) / 2u, other = EARLIER(middle);
        const real key = LOAD(AT0(other));
        const bool is_less = key < own_key || (isnan(own_key) && !isnan(key));
        const bool is_more = own_key < key || (isnan(key) && !isnan(own_key));
        const bool is_before = is_less || is_more ? is_more == is_descending : other < own;
        if (is_before) low = middle + 1u;
        else high = middle;
    }
    rank += low - begin;
}
if (rank < kept) ORDER(rank) = own;
#endif
