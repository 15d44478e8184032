//! Reads one quantised weight, as MLX or bitsandbytes stored it.

use candle_core::{DType, Error, Result, Tensor, bail};
use serde::Deserialize;

use crate::backend::{Encoding, Format, NESTED_BLOCK_SIZE, NF4_STATE, NF4_VALUES, QuantizedWeight, first_not_finite};
use crate::checkpoint::{Candidate, Entry, Source, file_error};
use crate::tensor::{elements, upload};

const MAX_STATE_BYTES: usize = 1 << 16;

/// The file's `weight`, if it is quantised, for a layer that holds `like` as floats.
pub fn read(source: &Source, weight: &Candidate, like: &Tensor) -> Result<Option<QuantizedWeight>> {
    let name = weight.name_in_file;
    let layer = name.strip_suffix("weight").map(|prefix| StoredLayer { source, prefix });
    let Some(layer) = layer.filter(StoredLayer::is_quantized) else { return Ok(None) };
    if weight.is_transposed {
        return Err(file_error(&source.path, format_args!("{name} is quantised, so it can't be transposed")));
    }
    layer.read(like).map(Some).map_err(|cause| file_error(&source.path, format_args!("{name}: {cause}")))
}

/// The tensors of one of a file's layers.
struct StoredLayer<'a> {
    source: &'a Source,
    /// What their names start with.
    prefix: &'a str,
}

/// What bitsandbytes stores as JSON.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct State {
    quant_type: String,
    blocksize: usize,
    shape: Vec<usize>,
    /// That of the weight that was quantised. bitsandbytes' products round the values to the input's instead.
    #[serde(rename = "dtype")]
    _dtype: String,
    nested_blocksize: Option<usize>,
    nested_dtype: Option<String>,
    nested_offset: Option<f32>,
}

impl<'a> StoredLayer<'a> {
    fn is_quantized(&self) -> bool {
        let has_floats = self.entry("weight").and_then(Entry::dtype).is_ok_and(|dtype| dtype.is_float());
        let has_scales = ["scales", "biases", "weight.absmax"].into_iter().any(|part| self.has(part));
        self.has(NF4_STATE) || has_scales && !has_floats
    }

    fn read(&self, like: &Tensor) -> Result<QuantizedWeight> {
        let dims = like.dims2()?.into();
        let is_nf4 = self.has(NF4_STATE) || self.has("weight.absmax");
        let encoding = if is_nf4 { self.nf4_encoding(dims)? } else { self.affine_encoding(dims)? };
        let parts = encoding.format.part_names().iter().map(|name| self.entry(name)?.read());
        let weight = QuantizedWeight::from_parts(encoding, parts.collect::<Result<_>>()?, like.dtype())?;
        check_values(&weight)?;
        weight.map_parts(|part| upload(part, like.device()))
    }

    fn has(&self, part: &str) -> bool {
        self.entry(part).is_ok()
    }

    fn entry(&self, part: &str) -> Result<&'a Entry> {
        let name = format!("{}{part}", self.prefix);
        self.source.entries.get(&name).ok_or_else(|| Error::msg(format!("it is quantised, but the file lacks {name}")))
    }

    /// The settings follow from the shapes, given the length of a row.
    fn affine_encoding(&self, [rows, columns]: [usize; 2]) -> Result<Encoding> {
        let (codes, scales) = (self.entry("weight")?, self.entry("scales")?);
        if scales.dtype()? == DType::U8 {
            bail!("MLX's modes mxfp4, nvfp4 and mxfp8 are not supported, only affine")
        }
        let whole_ratio = |total: usize, part: usize| total.checked_div(part).filter(|_| total.is_multiple_of(part));
        if let (&[code_rows, words], &[_, groups]) = (codes.dims(), scales.dims())
            && code_rows == rows
            && let Some(bits) = whole_ratio(words.saturating_mul(32), columns)
            && let Some(group_size) = whole_ratio(columns, groups)
        {
            let encoding = Encoding::affine(bits, group_size, [rows, columns]);
            return encoding.format.check(columns).map(|()| encoding);
        }
        bail!(
            "its codes of shape {:?} and scales of shape {:?} don't fit the model's shape {:?}",
            codes.dims(),
            scales.dims(),
            [rows, columns]
        )
    }

    fn nf4_encoding(&self, dims: [usize; 2]) -> Result<Encoding> {
        let entry = self.entry(NF4_STATE)?;
        if entry.dtype()? != DType::U8 || !matches!(entry.dims(), &[length] if length <= MAX_STATE_BYTES) {
            bail!("its quant_state is not a vector of at most {MAX_STATE_BYTES} bytes")
        }
        let state: State = serde_json::from_slice(&elements(&entry.read()?)?)
            .map_err(|cause| Error::msg(format!("its quant_state is not valid: {cause}")))?;
        if state.quant_type != "nf4" {
            bail!("bitsandbytes' quant_type {:.40} is not supported, only nf4", state.quant_type)
        }
        if state.shape != dims {
            bail!("its shape is {:?} in the file and {dims:?} in the model", state.shape)
        }
        if self.entry("weight")?.dtype()? != DType::U8 {
            bail!("a bnb_4bit_quant_storage other than uint8 is not supported")
        }
        let nested_offset = match (state.nested_blocksize, state.nested_dtype.as_deref(), state.nested_offset) {
            (None, None, None) => None,
            (Some(NESTED_BLOCK_SIZE), Some("float32"), Some(offset)) if offset.is_finite() => Some(offset),
            _ => bail!(
                "double quantisation needs a nested_blocksize of {NESTED_BLOCK_SIZE}, a nested_dtype of float32 and a \
                 finite nested_offset"
            ),
        };
        let format = Format::NF4 { block_size: state.blocksize, double_quant: nested_offset.is_some() };
        Ok(Encoding { format, dims, nested_offset: nested_offset.unwrap_or(0.0) })
    }
}

fn check_values(weight: &QuantizedWeight) -> Result<()> {
    for (name, part) in weight.named_parts().filter(|(_, part)| part.dtype().is_float()) {
        if first_not_finite(&[part])?.is_some() {
            bail!("`{name}` has values that are not finite")
        }
        if Format::is_setting(name) && elements::<f32>(part)? != NF4_VALUES {
            bail!("`{name}` doesn't hold NF4's values")
        }
    }
    Ok(())
}
