// What the kernels of both dialects share. `real`, MAX_OPERANDS and MAX_RANK are already defined.
FUNCTION float load_f32(float value) { return value; }
FUNCTION float store_f32(float value) { return value; }

// Metal's own bfloat needs version 3.1.
FUNCTION float load_bf16(ushort value) { return from_bits((uint)value << 16); }

FUNCTION ushort store_bf16(float value) {
    const uint bits = to_bits(value);
    return isnan(value) ? (ushort)0x7fc0 : (ushort)((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

// Laid out as `Arguments` in plan.rs. `dims` and `strides` leave out the last dimension, which runs along a row.
struct Arguments {
    real options[96 / sizeof(real)];
    uint key[2];
    uint rows;
    uint columns;
    uint rows_per_group;
    uint rows_per_run;
    uint groups_per_run;
    uint rank;
    uint settings[4];
    uint dims[MAX_RANK];
    uint offsets[MAX_OPERANDS];
    uint column_strides[MAX_OPERANDS];
    uint strides[MAX_OPERANDS][MAX_RANK];
};
