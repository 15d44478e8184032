//! Saving and loading.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::*;
use tempfile::tempdir;

use crate::common::*;
use crate::{CPU, network, snapshot};

pub fn pair(first: &str, second: &str) -> Result<Container> {
    let mut model = Container::new();
    model.register_parameter(first, &random(2, 0))?;
    model.register_parameter(second, &random(3, 1))?;
    Ok(model)
}

/// Writes a file with candle's own writer. Each tensor is all sevens.
pub fn write(path: PathBuf, sizes: &[(&str, usize)]) -> Result<PathBuf> {
    let tensors = sizes.iter().map(|&(name, size)| (name, vector(&vec![7.0; size], CPU, DType::F32)));
    candle_core::safetensors::save(&tensors.collect(), &path)?;
    Ok(path)
}

#[test]
fn a_model_round_trips_and_opens_from_its_file_alone() -> Result<()> {
    let folder = tempdir()?;
    let path = folder.path().join("model.safetensors");
    for (device, dtype) in targets() {
        let (saved, mut loaded) = (network(0, dtype, &device), network(1, dtype, &device));
        saved.save(&path)?;
        let bytes = fs::read(&path)?;
        loaded.load(folder.path())?;
        loaded.save(&path)?;
        assert!(fs::read(&path)? == bytes, "the same model gives the same bytes");

        let (opened, x) = (Sequential::open(&path, &device)?, place(&random((3, 6), 0), &device, dtype));
        assert_eq!((snapshot(&opened), opened.to_string()), (snapshot(&saved), saved.to_string()));
        assert_eq!(values(&opened.forward(&x)?), values(&saved.forward(&x)?));
        assert_eq!(values(&candle_core::safetensors::load(&path, CPU)?["4.0.weight"]), snapshot(&saved)[4].1);
    }
    assert_eq!(folder.path().read_dir()?.count(), 1);
    Ok(())
}

#[test]
fn a_strict_load_lists_every_fault_and_changes_nothing() -> Result<()> {
    let folder = tempdir()?;
    let path = write(folder.path().join("m"), &[("a", 2), ("b", 3), ("wide", 9)])?;
    let mut model = pair("a", "c")?;
    model.register_buffer("wide", &random(4, 0))?;
    let before = snapshot(&model);
    assert_refused(
        model.load(&path),
        &[path.to_str().unwrap(), "missing: c", "unexpected: b", "wide is [9] in the file and [4]"],
    );
    assert_eq!(snapshot(&model), before);

    let report = model.load_with(&path, &LoadOptions::default().strict(false))?;
    assert_eq!([report.loaded, report.missing, report.unexpected, report.mismatched], [["a"], ["c"], ["b"], ["wide"]]);
    assert_eq!(snapshot(&model), [("a".into(), vec![7.0; 2]), before[1].clone()]);
    Ok(())
}

#[test]
fn a_prefix_is_suggested_and_can_be_stripped() -> Result<()> {
    let folder = tempdir()?;
    let names = [("module._orig_mod.a", 2), ("module._orig_mod.b", 3), ("module.bn.num_batches_tracked", 1)];
    let (path, mut model) = (write(folder.path().join("m"), &names)?, pair("a", "b")?);
    assert_refused(model.load(&path), &[r#"strip_prefix("module._orig_mod.")"#]);
    model.load_with(&path, &LoadOptions::default().strip_prefix("module.").strip_prefix("_orig_mod."))?;
    assert_eq!(snapshot(&model)[1].1, [7.0; 3]);

    let mut outer = Container::new();
    outer.register_module("net", model)?;
    let path = write(path, &[("a", 2), ("b", 3)])?;
    assert_refused(outer.load(&path), &[r#"rename("", "net.")"#]);
    outer.load_with(&path, &LoadOptions::default().rename("", "net."))?;
    assert_refused(outer.load_with(&path, &LoadOptions::default().rename("b", "a")), &["same name"]);
    Ok(())
}

#[test]
fn loading_casts_and_reaches_frozen_tensors_and_optimisers() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let saved = network(0, DType::BF16, CPU);
    saved.save(file.path())?;
    for device in devices() {
        let mut model = network(1, DType::F32, &device);
        model.freeze("0")?;
        let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.1)?;
        model.load(file.path())?;
        assert!(snapshot(&model) == snapshot(&saved) && model.parameters()[0].dtype() == DType::F32);
        optimiser.backward_step(&model.forward(&random((2, 6), 0).to_device(&device)?)?.sum_all()?)?;
        let changed = snapshot(&model).into_iter().zip(snapshot(&saved)).filter(|(after, before)| after != before);
        assert_eq!(changed.count(), saved.parameters().len() - 2);
    }
    Ok(())
}

#[test]
fn strided_tensors_save_and_load() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for layout in LAYOUTS {
        let holding = |seed| -> Result<Container> {
            let mut model = Container::new();
            model.register_buffer("x", &layout.store(&random((3, 4), seed))?)?;
            model.register_buffer("empty", &random((0, 4), seed))?;
            Ok(model)
        };
        let (saved, mut loaded) = (holding(0)?, holding(1)?);
        saved.save(file.path())?;
        loaded.load(file.path())?;
        assert_eq!(values(&loaded.buffers()[0]), values(&saved.buffers()[0]), "{layout:?}");
    }
    Ok(())
}

#[test]
fn an_index_reads_only_its_own_shards_inside_its_folder() -> Result<()> {
    let outer = tempdir()?;
    let folder = outer.path().join("model");
    fs::create_dir(&folder)?;
    write(folder.join("one.safetensors"), &[("a", 2)])?;
    write(folder.join("two.safetensors"), &[("b", 3)])?;
    fs::write(folder.join("stale.safetensors"), "not read")?;
    let outside = write(outer.path().join("outside.safetensors"), &[("b", 3)])?;
    let mut model = pair("a", "b")?;
    assert_refused(model.load(&folder), &["several", "one.safetensors"]);

    let index = folder.join("model.safetensors.index.json");
    let map_b_to = |shard: &str| {
        fs::write(
            &index,
            format!(
                "\u{feff}{}",
                serde_json::json!({"metadata": {}, "weight_map": {"a": "one.safetensors", "b": shard}})
            ),
        )
    };
    let faults = [
        ("../outside.safetensors", "outside the index's folder"),
        (outside.to_str().unwrap(), "outside the index's folder"),
        ("one.safetensors", "lacks it"),
        ("three.safetensors", "three.safetensors"),
    ];
    for (shard, cause) in faults {
        map_b_to(shard)?;
        assert_refused(model.load(&folder), &[cause]);
        assert_eq!(snapshot(&model), snapshot(&pair("a", "b")?));
    }
    map_b_to("two.safetensors")?;
    for path in [&folder, &index] {
        let mut model = pair("a", "b")?;
        model.load(path)?;
        assert_eq!(snapshot(&model), [("a".into(), vec![7.0; 2]), ("b".into(), vec![7.0; 3])]);
    }
    Ok(())
}

/// mlx-lm writes an index that names the one file. One that names others is left from an earlier model.
#[test]
fn a_single_file_comes_before_an_index_beside_it() -> Result<()> {
    let folder = tempdir()?;
    write(folder.path().join("model.safetensors"), &[("a", 2), ("b", 3)])?;
    for shard in ["model.safetensors", "earlier.safetensors"] {
        let index = serde_json::json!({"metadata": {"total_size": 20}, "weight_map": {"a": shard, "b": shard}});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string())?;
        let mut model = pair("a", "b")?;
        model.load(&folder)?;
        assert_eq!(snapshot(&model), [("a".into(), vec![7.0; 2]), ("b".into(), vec![7.0; 3])]);
    }
    Ok(())
}

#[test]
fn a_wrong_file_is_named_for_what_it_is() -> Result<()> {
    let folder = tempdir()?;
    let mut model = pair("a", "b")?;
    assert_refused(model.load(folder.path()), &["no safetensors file"]);
    let path = folder.path().join("pytorch_model.bin");
    assert_refused(model.load(&path), &["pytorch_model.bin"]);
    model.save(&path)?;
    assert_refused(model.load(folder.path()), &["pytorch_model.bin", "pickle"]);

    let good = fs::read(&path)?;
    let files: &[(&[u8], &str)] = &[
        (b"", "empty"),
        (&good[..5], "cut off"),
        (&good[..20], "cut off"),
        (&good[..good.len() - 1], "cut off"),
        (&[&good[..], b"\n"].concat(), "1 bytes follow"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08\0\0\0\0\0\0", "pickle"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "pickle"),
        (b"GGUF\x03\0\0\0\0\0\0\0", "GGUF"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\xff\xff\xff\xff\xff\xff\xff\xff{}", "limit"),
        (b"just some words", "not a safetensors file"),
    ];
    for (bytes, cause) in files {
        fs::write(&path, bytes)?;
        assert_refused(model.load(&path), &["pytorch_model.bin", cause]);
    }
    Ok(())
}

#[test]
fn a_mutated_file_loads_or_changes_nothing() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    network(0, DType::F32, CPU).save(file.path())?;
    let (good, untouched) = (fs::read(file.path())?, network(1, DType::F32, CPU));
    let header = 8 + u64::from_le_bytes(good[..8].try_into()?) as u32;
    let mut refused = 0;
    for (round, position) in Generator::new(0).permutation(header).into_iter().take(600).enumerate() {
        let mut bytes = good.clone();
        bytes[position as usize] = b"09\"{}[],-e\xff\0"[round % 12];
        fs::write(file.path(), bytes)?;
        let _ = Sequential::open(file.path(), CPU);
        let mut model = untouched.deep_clone()?;
        if model.load(file.path()).is_err() {
            assert_eq!(snapshot(&model), snapshot(&untouched));
            refused += 1;
        }
    }
    assert!(refused > 300);
    Ok(())
}

#[test]
fn metadata_round_trips_as_text() -> Result<()> {
    let (file, mut model) = (tempfile::NamedTempFile::new()?, network(0, DType::F32, CPU));
    let options = SaveOptions::default().metadata("note", "\"naïve\"\n<b>{0}</b>");
    model.save_with(file.path(), &options)?;
    let expected = options.metadata("format", "pt").metadata;
    assert_eq!(checkpoint::metadata(file.path())?, expected);
    assert_eq!(model.load_with(file.path(), &LoadOptions::default())?.metadata, expected);
    assert_refused(
        model.save_with(file.path(), &SaveOptions::default().metadata("candle_layers.config", "")),
        &["reserved"],
    );
    Ok(())
}

#[test]
fn a_save_that_fails_half_way_leaves_the_old_file() -> Result<()> {
    let folder = tempdir()?;
    let path = write(folder.path().join("m"), &[("a", 2)])?;
    let old = fs::read(&path)?;
    // Its shape claims more than it stores, which only shows once the first tensor has been written.
    let storage = candle_core::Storage::Cpu(candle_core::CpuStorage::F32(vec![0.0]));
    let hollow = Tensor::from_storage(storage, 9, candle_core::op::BackpropOp::none(), false);
    assert_refused(
        checkpoint::save(&[("a".into(), random(9000, 0)), ("b".into(), hollow)], &path, &SaveOptions::default()),
        &["reaches past"],
    );
    assert!(fs::read(&path)? == old && folder.path().read_dir()?.count() == 1);

    let model = pair("a", "b")?;
    assert_refused(model.save(folder.path()), &["not a regular file"]);
    assert_refused(model.save(folder.path().join("absent/m")), &["absent", "folder does not exist"]);
    Ok(())
}

#[cfg(unix)]
#[test]
fn saving_follows_the_umask_and_keeps_permissions_and_links() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let mode = |path: &Path| path.metadata().map(|metadata| metadata.permissions().mode() & 0o777);
    let (folder, model) = (tempdir()?, pair("a", "b")?);
    let [plain, path, link] = ["plain", "model", "link"].map(|name| folder.path().join(name));
    fs::write(&plain, "")?;
    model.save(&path)?;
    assert_eq!(mode(&path)?, mode(&plain)?);

    symlink("later", folder.path().join("dangling"))?;
    model.save(folder.path().join("dangling"))?;
    assert!(folder.path().join("later").is_file());

    fs::set_permissions(&path, fs::Permissions::from_mode(0o640))?;
    symlink(&path, &link)?;
    pair("x", "y")?.save(&link)?;
    assert!(link.is_symlink() && mode(&path)? == 0o640 && checkpoint::read(&path, CPU)?.contains_key("x"));
    Ok(())
}

#[test]
fn layers_share_a_stream_after_loading_only_if_they_did_before() -> Result<()> {
    let layer = RReLU::default().with_seed(1);
    let saved = Sequential::new().with(layer.deep_clone()?).with(layer.deep_clone()?).with(layer.clone()).with(layer);
    let (file, x) = (tempfile::NamedTempFile::new()?, random(50, 0));
    saved.forward(&x)?;
    saved.save(file.path())?;
    assert_eq!(values(&Sequential::open(file.path(), CPU)?.forward(&x)?), values(&saved.forward(&x)?));
    Ok(())
}

/// On CUDA, `slice_set` has no kernel for i16 or i32, nor for bf16 below sm_80.
#[test]
fn buffers_of_every_dtype_load_in_place_on_every_device() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("buffers.safetensors");
    for device in devices() {
        for dtype in [DType::U8, DType::I16, DType::I32, DType::U32, DType::I64, DType::F16, DType::BF16] {
            checkpoint::save(&[("counts".into(), vector(&[1.0, 2.0], CPU, dtype))], &path, &SaveOptions::default())?;
            let surrounded = vector(&[9.0; 4], &device, dtype);
            let mut model = Container::new();
            model.register_buffer("counts", &surrounded.narrow(0, 1, 2)?)?;
            model.load(&path)?;
            assert_eq!(values(&surrounded), [9.0, 1.0, 2.0, 9.0], "{dtype:?}");
        }
    }
    Ok(())
}
