//! Saving and loading, of plain tensors and of trees.

use std::collections::BTreeMap;

use candle_core::{Result, Tensor};
use candle_layers::checkpoint::{self, metadata, read, save};
use candle_layers::{Container, Dropout, Layer, Linear, LoadOptions, LoadReport, SaveOptions};

use crate::check::{CPU, Folder, close, matrix, names, plain_data, values, variable, vector};

pub fn run(folder: &Folder) -> Result<()> {
    options();
    tensors(folder)?;
    trees(folder)?;
    report(folder)?;
    random_state(folder)
}

/// The types of these bindings prove that the root and the module name the same structs.
fn options() {
    let mut saving: checkpoint::SaveOptions = SaveOptions::default();
    saving.metadata = BTreeMap::from([("epoch".to_owned(), "3".to_owned())]);
    assert_eq!(SaveOptions::default().metadata("epoch", String::from("3")), saving);
    plain_data(&saving);

    let mut loading: checkpoint::LoadOptions = LoadOptions::default();
    assert!(loading.strict && loading.random_state && loading.renames.is_empty());
    loading.strict = false;
    loading.random_state = false;
    loading.renames = vec![("a.".to_owned(), "b.".to_owned()), ("c.".to_owned(), String::new())];
    let chained = LoadOptions::default().strict(false).random_state(false);
    assert_eq!(chained.rename("a.", String::from("b.")).strip_prefix("c."), loading);
    plain_data(&loading);

    let report: checkpoint::LoadReport = LoadReport::default();
    assert!(report.loaded.is_empty());
    plain_data(&report);
}

fn tensors(folder: &Folder) -> Result<()> {
    let path = folder.join("tensors.safetensors");
    save(&[("a".to_owned(), vector(&[1.0, 2.0]))], &path, &SaveOptions::default().metadata("epoch", "3"))?;
    let found: BTreeMap<String, Tensor> = read(&path, CPU)?;
    close(&found["a"], &[1.0, 2.0]);
    close(&candle_core::safetensors::load(&path, CPU)?["a"], &[1.0, 2.0]);
    let notes: BTreeMap<String, String> = metadata(path.to_str().unwrap())?;
    assert_eq!(notes["epoch"], "3");
    assert!(read(folder.join("absent.safetensors"), CPU).is_err());
    Ok(())
}

fn trees(folder: &Folder) -> Result<()> {
    let path = folder.join("tree.safetensors");
    Linear::new(matrix([[1.0, 2.0]]), Some(vector(&[3.0]))).save(&path)?;
    assert_eq!(names(read(&path, CPU)?), ["bias", "weight"]);

    // Loading is in place, so a handle taken before it sees the new values.
    let weight = variable(matrix([[0.0, 0.0]]));
    assert!(Linear::new(weight.clone(), None).load(&path).is_err());
    close(&weight, &[0.0, 0.0]);
    Linear::new(weight.clone(), Some(vector(&[0.0]))).load(path)?;
    close(&weight, &[1.0, 2.0]);
    Ok(())
}

fn report(folder: &Folder) -> Result<()> {
    let holding = |tensors: [(&str, &[f64]); 3]| -> Result<Box<dyn Layer>> {
        let mut container = Container::new();
        tensors.iter().try_for_each(|(name, values)| container.register_buffer(name, &vector(values)))?;
        Ok(Box::new(container))
    };
    let saved = holding([("old_kept", &[1.0]), ("extra", &[2.0]), ("resized", &[3.0])])?;
    let mut model = holding([("new_kept", &[0.0]), ("added", &[0.0]), ("resized", &[0.0, 0.0])])?;

    let (path, options) = (folder.join("report.safetensors"), LoadOptions::default().rename("old_", "new_"));
    <dyn Layer>::save_with(&*saved, &path, &SaveOptions::default().metadata("epoch", "3"))?;
    let LoadReport { loaded, missing, unexpected, mismatched, metadata, .. } =
        <dyn Layer>::load_with(&mut *model, &path, &options.strict(false))?;
    let lists: [Vec<String>; 4] = [loaded, missing, unexpected, mismatched];
    assert_eq!(lists, [["new_kept"], ["added"], ["extra"], ["resized"]]);
    assert_eq!(BTreeMap::get(&metadata, "epoch").map(String::as_str), Some("3"));
    close(&model.buffers()[0], &[1.0]);
    Ok(())
}

fn random_state(folder: &Folder) -> Result<()> {
    let (path, x) = (folder.join("dropout.safetensors"), vector(&[1.0; 128]));
    let (saved, mut restored) = (Dropout::default().with_seed(1), Dropout::default().with_seed(2));
    saved.save(&path)?;
    let next = values(&saved.forward(&x)?);
    restored.load_with(&path, &LoadOptions::default().random_state(false))?;
    assert_ne!(values(&restored.forward(&x)?), next);
    restored.load(&path)?;
    close(&restored.forward(&x)?, &next);
    Ok(())
}
