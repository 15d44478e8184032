//! Detects ranks that differ before they exchange tensors, which would hang or mix up their messages.
//!
//! Each rank lists facts, as phrases that follow "rank 1 has". Only a checksum travels, unless the checksums differ.

use candle_core::{Error, Result, Tensor, bail};

use crate::backend::collective::Engine;
use crate::tensor::Backend;

/// The sum of the ranks' `number`s. If their `facts` differ, all get an error that names the first difference.
pub fn agree(peers: &dyn Engine, facts: &[String], number: f64) -> Result<f64> {
    let written = serde_json::to_vec(facts).map_err(Error::wrap)?;
    let words = peers.gather(vec![crc32fast::hash(&written).into(), number.to_bits()])?;
    let (by_rank, _) = words.as_chunks();
    let [expected, _] = by_rank[0];
    let Some(rank) = by_rank.iter().position(|&[checksum, _]| checksum != expected) else {
        return Ok(by_rank.iter().map(|&[_, number]| f64::from_bits(number)).sum());
    };

    let facts_of = |rank| -> Result<Vec<String>> {
        serde_json::from_slice(&peers.bytes_from(rank, written.clone())?).map_err(Error::wrap)
    };
    let lists = [facts_of(0)?, facts_of(rank)?];
    let shared = lists[0].iter().zip(&lists[1]).take_while(|(first, other)| first == other).count();
    let [first, other] = lists.each_ref().map(|list| list.get(shared).map_or("nothing there", String::as_str));
    bail!("parallel: the ranks differ: rank 0 has {first}, but rank {rank} has {other}")
}

/// All that decides how a tensor travels, such as "the buffer mask, of u8 [8, 8] on Cuda".
pub fn describe(role: &str, name: &str, tensor: &Tensor) -> String {
    let dtype = tensor.dtype().as_str();
    let layout = if tensor.is_contiguous() { "" } else { ", not contiguous" };
    format!("the {role} {name}, of {dtype} {:?} on {:?}{layout}", tensor.dims(), Backend::of(tensor.device()))
}
