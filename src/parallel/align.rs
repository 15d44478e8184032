//! Copies rank 0's model to every rank.

use candle_core::{Result, Tensor, bail};

use super::agreement::describe;
use crate::backend::collective::Engine;
use crate::layer::Embedding;
use crate::random::Stream;
use crate::tensor::ties;
use crate::tree::{Kind, Layer, tensors};

/// Refuses a layer whose forward pass changes its weights, since each rank would change different rows.
pub fn check_replicable(model: &dyn Layer) -> Result<()> {
    for (path, layer) in model.named_modules() {
        if layer.downcast_ref::<Embedding>().is_some_and(|embedding| embedding.options().max_norm.is_some()) {
            bail!("Replica: the Embedding at {path:?} has a max_norm, by which each rank would shrink other rows")
        }
    }
    Ok(())
}

/// Each layer with its options, then each tie, and then each tensor.
pub fn facts_of(model: &dyn Layer) -> Vec<String> {
    let layer = |(path, layer): (String, &dyn Layer)| {
        format!("the layer {}({}) at {path:?}", layer.name(), layer.own_settings())
    };
    let parameter = |(name, tensor): (String, Tensor)| {
        describe(if tensor.is_variable() { "parameter" } else { "frozen parameter" }, &name, &tensor)
    };
    let mut facts = Vec::from_iter(model.named_modules().into_iter().map(layer));
    facts.push("no more layers".into());
    facts.extend(facts_of_ties(model));
    facts.push("no more ties".into());
    facts.extend(model.named_parameters().into_iter().map(parameter));
    facts.extend(model.named_buffers().iter().map(|(name, tensor)| describe("buffer", name, tensor)));
    facts.push(format!("{} layers that draw random numbers", streams_of(model).len()));
    facts
}

fn facts_of_ties(model: &dyn Layer) -> Vec<String> {
    let tensors = tensors(model, Kind::Any);
    let mut facts = Vec::new();
    for tie in ties(&tensors) {
        let (base_name, base) = tie.base();
        for (name, member) in tie.members().filter(|(name, _)| name != base_name) {
            let offset = member.layout().start_offset() as isize - base.layout().start_offset() as isize;
            facts.push(format!("{name} tied to {base_name}, at offset {offset} with strides {:?}", member.stride()));
        }
    }
    facts
}

pub fn streams_of(model: &dyn Layer) -> Vec<Stream> {
    model.modules().into_iter().filter_map(Layer::stream).cloned().collect()
}

/// Copies the tensors, and the seeds too, since only rank 0's are saved. Each rank derives its own random numbers from
/// those seeds.
pub fn copy_rank_0(peers: &dyn Engine, model: &mut dyn Layer) -> Result<()> {
    for tensor in model.parameters().iter().chain(&model.buffers()) {
        peers.broadcast(tensor)?;
    }

    let own = Vec::from_iter(streams_of(model).iter().map(|stream| <[u64; 2]>::from(stream.position())));
    let bytes = peers.bytes_from(0, bytemuck::cast_slice(&own).into())?;
    let mut positions = bytes.chunks(size_of::<[u64; 2]>()).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
    model.apply(&mut |_, layer| {
        if let Some(stream) = layer.stream_mut()
            && let Some(position) = positions.next()
        {
            stream.resume_on_rank(position.into(), peers.place().rank);
        }
        Ok(())
    })
}
