//! candle-nn's kinds of attention, as calls of this crate's one.

use candle_core::{Device, Result, Tensor};

use crate::activation::tanh;
use crate::ops::{AttentionCall, add, matmul, mul, reshape, t, to_dtype};
use crate::tensor::{check_float, compute_dtype, upload};

/// How the queries score the keys.
pub struct Scores {
    /// Each is `(batch, heads, length, size)`.
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: f64,
    /// A score `s` becomes `softcap · tanh(s / softcap)`.
    pub softcap: Option<f32>,
    /// What is then added.
    bias: Option<Tensor>,
    /// Query `i` is at key `i + shift`. By default the last query is at the last key.
    pub shift: isize,
    /// How many keys before its own a query sees, if not all.
    pub behind: Option<usize>,
    /// How many after it.
    pub ahead: Option<usize>,
}

impl Scores {
    pub fn new([query, key, value]: [&Tensor; 3], scale: f32) -> Result<Self> {
        let (_, _, queries, _) = query.dims4()?;
        let (_, _, keys, _) = key.dims4()?;
        Ok(Self {
            query: query.clone(),
            key: key.clone(),
            value: value.clone(),
            scale: scale.into(),
            softcap: None,
            bias: None,
            shift: keys as isize - queries as isize,
            behind: None,
            ahead: None,
        })
    }

    /// Makes the bias this mask.
    pub fn set_mask(&mut self, mask: &Tensor) -> Result<()> {
        check_float("an attention mask", mask.dtype())?;
        self.bias = Some(mask.clone());
        Ok(())
    }

    /// Makes the bias ALiBi's: minus the head's slope times the distance from query to key.
    pub fn set_alibi(&mut self, slopes: &Tensor) -> Result<()> {
        let shape @ (queries, keys) = (self.query.dim(2)?, self.key.dim(2)?);
        let own_keys = (0..queries).map(|query| self.shift.saturating_add_unsigned(query));
        let row = |own: isize| (0..keys).map(move |key| -(own.abs_diff(key as isize) as f32));
        let closeness = Tensor::from_vec(own_keys.flat_map(row).collect(), shape, &Device::Cpu)?;
        self.set_mask(&upload(&closeness, self.query.device())?)?;
        self.scale_bias(slopes)
    }

    /// Multiplies any bias by each head's slope.
    pub fn scale_bias(&mut self, slopes: &Tensor) -> Result<()> {
        let slopes = self.widened(&reshape(slopes, (self.query.dim(1)?, 1, 1))?)?;
        self.bias = self.bias.as_ref().map(|bias| mul(&self.widened(bias)?, &slopes)).transpose()?;
        Ok(())
    }

    /// `(batch, heads, queries, value_size)`, which lies in memory as the query does.
    pub fn attend(mut self) -> Result<Tensor> {
        // The fused op has no cap, so it gets the capped scores as its bias, and adds nothing to them.
        if let Some(softcap) = self.softcap {
            let capped = self.capped(softcap.into())?;
            self.bias = Some(self.bias.iter().try_fold(capped, |capped, bias| add(&capped, &self.widened(bias)?))?);
            self.scale = 0.0;
        }
        let mut call = AttentionCall::new(&self.query, &self.key, &self.value, self.bias.as_ref(), true)?;
        call.set_scale(self.scale);
        call.set_band(self.shift, self.behind.unwrap_or(usize::MAX), self.ahead.unwrap_or(usize::MAX));
        call.output()
    }

    fn capped(&self, softcap: f64) -> Result<Tensor> {
        let (batch, heads, queries, size) = self.query.dims4()?;
        let (_, key_heads, keys, _) = self.key.dims4()?;
        let rows = (heads * queries).checked_div(key_heads).unwrap_or(0);
        let by_key_head = reshape(&self.widened(&self.query)?, (batch, key_heads, rows, size))?;
        let products = matmul(&by_key_head, &t(&self.widened(&self.key)?)?)?;
        let squashed = tanh(&mul(&products, self.scale / softcap)?, Default::default())?;
        reshape(&mul(&squashed, softcap)?, (batch, heads, queries, keys))
    }

    fn widened(&self, x: &Tensor) -> Result<Tensor> {
        to_dtype(x, compute_dtype(self.query.dtype()))
    }
}
