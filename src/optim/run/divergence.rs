//! Keeps a run that has diverged from replacing its last good save.

use candle_core::{Result, bail};

use super::stored::Stored;
use crate::backend::first_not_finite;
use crate::tensor::parameters::is_trained;
use crate::tensor::{Named, elements};

/// The index of the first that holds NaN or infinity. The host waits for a GPU once.
fn find_not_finite(tensors: &[&Named]) -> Result<Option<usize>> {
    let detached = Vec::from_iter(tensors.iter().map(|(_, tensor)| tensor.detach()));
    first_not_finite(&Vec::from_iter(&detached))
}

pub fn check_optimiser(state: &[Named]) -> Result<()> {
    let state = Vec::from_iter(state.iter().filter(|(_, tensor)| tensor.dtype().is_float()));
    if let Some(index) = find_not_finite(&state)? {
        bail!("the optimiser's {} holds NaN or infinity, so the run was not saved", state[index].0)
    }
    Ok(())
}

/// Refuses NaN. A mask may hold infinity, so that is refused only where the `earlier` save has a finite value. If that
/// save is not the run's own, it says nothing of the masks, and only trainable tensors are held to it.
pub fn check_model(tensors: &[Named], earlier: Option<&Stored>, is_own: bool) -> Result<()> {
    let floats = Vec::from_iter(tensors.iter().filter(|(_, tensor)| tensor.dtype().is_float()));
    let Some(first) = find_not_finite(&floats)? else { return Ok(()) };
    for &named in &floats[first..] {
        if find_not_finite(&[named])?.is_none() {
            continue;
        }
        let (name, tensor) = named;
        let values = elements::<f64>(tensor)?;
        if values.iter().any(|value| value.is_nan()) {
            bail!("{name} holds NaN, so the run was not saved")
        }
        let Some(earlier) = earlier.filter(|_| is_own || tensor.track_op()) else { continue };
        let has_become_infinite = match earlier.model.entries.get(name).filter(|entry| entry.dims() == tensor.dims()) {
            Some(entry) => {
                let before = elements::<f64>(&entry.read()?)?;
                values.iter().zip(before).any(|(now, before)| now.is_infinite() && before.is_finite())
            }
            None => is_trained(tensor),
        };
        if has_become_infinite {
            bail!("{name} has become infinite since the last save, so that stays and the run was not saved")
        }
    }
    Ok(())
}
