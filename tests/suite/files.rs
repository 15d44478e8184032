//! Shards, and the dtypes and headers of other writers' files.

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::*;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, tempdir};

use crate::checkpoints::{pair, write};
use crate::common::*;
use crate::{CPU, network, snapshot};

/// A file with one vector, `x`, whose header starts with `padding`.
fn raw_file(padding: &str, dtype: &str, count: usize, data: &[u8]) -> Result<NamedTempFile> {
    let header = json!({"x": {"dtype": dtype, "shape": [count], "data_offsets": [0, data.len()]}});
    let header = format!("{padding}{header}");
    let file = NamedTempFile::new()?;
    fs::write(file.path(), [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat())?;
    Ok(file)
}

fn holding(tensor: Tensor) -> Result<Container> {
    let mut model = Container::new();
    model.register_buffer("x", &tensor)?;
    Ok(model)
}

fn listed(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::from_iter(folder.read_dir()?.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    Ok(names)
}

#[test]
fn a_header_may_start_with_white_space() -> Result<()> {
    for padding in [" ", "\n\t", &" ".repeat(100)] {
        assert_eq!(values(&checkpoint::read(raw_file(padding, "U8", 1, &[7])?.path(), CPU)?["x"]), [7.0]);
    }
    Ok(())
}

#[test]
fn dtypes_that_candle_lacks_are_widened() -> Result<()> {
    let cases: [(&str, &[u8], &[f64]); 7] = [
        ("BOOL", &[0, 1], &[0.0, 1.0]),
        ("I8", &[0x80, 0x7f], &[-128.0, 127.0]),
        ("U16", &[0xff, 0xff, 1, 0], &[65535.0, 1.0]),
        ("U64", &[0, 0, 0, 0, 1, 0, 0, 0], &[4294967296.0]),
        ("F8_E4M3", &[0x7e, 0x01, 0xb8, 0x7f], &[448.0, 0.001953125, -1.0, f64::NAN]),
        ("F8_E5M2", &[0x7b, 0xbc, 0x7c], &[57344.0, -1.0, f64::INFINITY]),
        ("F8_E8M0", &[127, 130, 0], &[1.0, 8.0, 2f64.powi(-127)]),
    ];
    for (dtype, data, expected) in cases {
        let file = raw_file("", dtype, expected.len(), data)?;
        check_close(&values(&checkpoint::read(file.path(), CPU)?["x"]), expected, 0.0, 0.0)?;
        let mut model = holding(Tensor::zeros(expected.len(), DType::F32, CPU)?)?;
        model.load(file.path())?;
        check_close(&values(&model.buffers()[0]), expected, 0.0, 0.0)?;
    }
    assert_refused(checkpoint::read(raw_file("", "U64", 1, &[0xff; 8])?.path(), CPU), &["x: ", "too large"]);
    assert_refused(checkpoint::read(raw_file("", "C64", 1, &[0; 8])?.path(), CPU), &["C64"]);
    Ok(())
}

#[test]
fn a_value_that_the_models_dtype_cannot_hold_is_refused() -> Result<()> {
    let file = NamedTempFile::new()?;
    let cases = [
        (DType::F32, DType::F16, 1e5, false),
        (DType::F32, DType::F16, 65519.0, true),
        (DType::F32, DType::F16, f64::NEG_INFINITY, true),
        (DType::BF16, DType::F16, -1e30, false),
        (DType::F32, DType::BF16, f32::MAX.into(), false),
        (DType::F64, DType::F32, 1e39, false),
        (DType::I64, DType::F16, 1e5, false),
        (DType::I64, DType::U8, 256.0, false),
        (DType::I64, DType::U32, -1.0, false),
        (DType::F32, DType::I64, 0.5, false),
        (DType::F32, DType::U8, 1.0, true),
    ];
    // The value is far into the tensor, which is read a run at a time.
    let mut stored = vec![1.0; 300_000];
    for (from, to, value, fits) in cases {
        stored[299_998] = value;
        holding(vector(&stored, CPU, from))?.save(file.path())?;
        let mut model = holding(Tensor::zeros(stored.len(), to, CPU)?)?;
        let outcome = model.load(file.path());
        let loaded = values(&model.buffers()[0]);
        if fits {
            outcome?;
            assert!(loaded == values(&vector(&stored, CPU, to)));
        } else {
            assert_refused(outcome, &["x: it holds", to.as_str()]);
            assert_eq!(largest(&loaded), 0.0);
        }
    }
    Ok(())
}

#[test]
fn a_file_of_mixed_dtypes_opens_in_one_that_holds_them_all() -> Result<()> {
    let file = NamedTempFile::new()?;
    for (first, rest) in [(DType::BF16, DType::F32), (DType::BF16, DType::F16)] {
        let mut saved = network(0, rest, CPU);
        saved.get_mut(0).unwrap().to_dtype(first)?;
        saved.save(file.path())?;
        let opened = Sequential::open(file.path(), CPU)?;
        assert!(snapshot(&opened) == snapshot(&saved) && opened.parameters()[0].dtype() == DType::F32);
    }
    Ok(())
}

/// The file is sparse, and larger than any machine's memory.
#[cfg(target_os = "linux")]
#[test]
fn reading_more_than_the_memory_holds_is_an_error() -> Result<()> {
    const BYTES: u64 = 1 << 40;
    let header = json!({"x": {"dtype": "F32", "shape": [BYTES / 4], "data_offsets": [0, BYTES]}}).to_string();
    let file = NamedTempFile::new()?;
    fs::write(file.path(), [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
    file.as_file().set_len(8 + header.len() as u64 + BYTES)?;
    assert_refused(checkpoint::read(file.path(), CPU), &["x: ", "not enough memory"]);
    Ok(())
}

#[test]
fn shards_that_disagree_on_an_unlisted_tensor_are_refused() -> Result<()> {
    let folder = tempdir()?;
    write(folder.path().join("s1"), &[("a", 2), ("c", 1)])?;
    write(folder.path().join("s2"), &[("b", 3), ("c", 1)])?;
    fs::write(folder.path().join("model.safetensors.index.json"), r#"{"weight_map": {"a": "s1", "b": "s2"}}"#)?;
    assert_eq!(checkpoint::read(folder.path(), CPU)?.len(), 3);
    checkpoint::save(
        &[("b".into(), random(3, 0)), ("c".into(), random(1, 0))],
        folder.path().join("s2"),
        &SaveOptions::default(),
    )?;
    assert_refused(checkpoint::read(folder.path(), CPU), &["\"c\"", "differs"]);
    Ok(())
}

#[test]
fn shards_round_trip_and_replace_the_folders_model() -> Result<()> {
    let outer = tempdir()?;
    let folder = outer.path().join("new/model");
    let in_shards = |bytes| SaveOptions::default().max_shard_size(bytes).metadata("note", "kept");
    pair("a", "b")?.save_to(folder.to_str().unwrap(), &in_shards(8))?;
    let index: Value = serde_json::from_slice(&fs::read(folder.join("model.safetensors.index.json"))?)?;
    let files = json!({"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"});
    assert_eq!(index, json!({"metadata": {"total_size": 20}, "weight_map": files}));

    fs::write(folder.join("config.json"), "{}")?;
    for (seed, bytes) in [(0, 100), (1, 100), (2, 1), (3, u64::MAX)] {
        let saved = network(seed, DType::F32, CPU);
        pair("a", "b")?.save(folder.join("model.safetensors"))?;
        saved.save_to(&folder, &in_shards(bytes))?;
        assert_eq!(snapshot(&Sequential::open(&folder, CPU)?), snapshot(&saved));
        assert_eq!(checkpoint::metadata(&folder)?["note"], "kept");
        let described = saved.named_parameters().into_iter().map(|(name, it)| (name, (it.dtype(), it.shape().clone())));
        assert_eq!(checkpoint::describe(&folder)?, described.collect());

        let names = listed(&folder)?;
        let shards = Vec::from_iter(names.iter().filter(|name| name.ends_with(".safetensors")));
        assert!(names.len() == shards.len() + 2 && shards[0].contains(&format!("of-{:05}", shards.len())), "{names:?}");
        for shard in shards {
            let tensors = checkpoint::read(folder.join(shard), CPU)?;
            assert!(
                tensors.len() == 1
                    || tensors.values().map(|tensor| 4 * tensor.elem_count() as u64).sum::<u64>() <= bytes
            );
        }
    }
    assert_refused(pair("a", "b")?.save_to(folder.join("m.safetensors"), &in_shards(8)), &["folder"]);
    Ok(())
}

#[test]
fn a_sharded_save_that_fails_half_way_changes_nothing() -> Result<()> {
    let folder = tempdir()?;
    let options = SaveOptions::default().max_shard_size(8);
    pair("a", "b")?.save_to(folder.path(), &options)?;
    let before = listed(folder.path())?;
    // Its shape claims more than it stores, which only shows once the first shard has been written.
    let storage = candle_core::Storage::Cpu(candle_core::CpuStorage::F32(vec![0.0]));
    let hollow = Tensor::from_storage(storage, 3, candle_core::op::BackpropOp::none(), false);
    assert_refused(
        checkpoint::save(&[("a".into(), random(2, 9)), ("b".into(), hollow)], folder.path(), &options),
        &["reaches past"],
    );
    assert_eq!(listed(folder.path())?, before);
    assert_eq!(values(&checkpoint::read(folder.path(), CPU)?["a"]), values(&random(2, 0)));
    Ok(())
}

#[test]
fn ten_times_the_layers_and_shards_take_ten_times_the_bytes() -> Result<()> {
    let bytes = |count: usize| -> Result<u64> {
        let layers = vec![LayerConfig::Linear(LinearOptions::new(2, 2)); count];
        let model = ModelConfig::new(layers).build(DType::F32, CPU, &mut Generator::new(0))?;
        let folder = tempdir()?;
        model.save_to(&folder, &SaveOptions::default().max_shard_size(24))?;
        Ok(bytes_in(folder.path()))
    };
    assert!(bytes(100)? < 11 * bytes(10)?);
    Ok(())
}

#[test]
fn other_files_are_saved_with_the_tensors_or_not_at_all() -> Result<()> {
    let outer = tempdir()?;
    let folder = outer.path().join("model");
    fs::create_dir_all(folder.join("taken"))?;
    let save = |name: &str, contents: &str| {
        let options = SaveOptions::default().file("config.json", contents).file(name, contents);
        Ok::<_, anyhow::Error>(pair("a", "b")?.save_to(folder.join("model.safetensors"), &options)?)
    };
    save("vocab.txt", "good")?;
    let faults = [
        ("../out", "within the folder"),
        ("", "within the folder"),
        ("./config.json", "within the folder"),
        ("taken/within", "within the folder"),
        ("taken", "is a folder"),
        ("model.safetensors", "two files"),
    ];
    for (name, cause) in faults {
        assert_refused(save(name, "bad"), &[cause]);
    }
    assert_eq!(listed(&folder)?, ["config.json", "model.safetensors", "taken", "vocab.txt"]);
    for name in ["config.json", "vocab.txt"] {
        assert_eq!(checkpoint::read_bytes(folder.join(name))?, b"good");
    }
    Ok(())
}

#[test]
fn a_journal_reaches_nothing_outside_its_folder() -> Result<()> {
    let outer = tempdir()?;
    let folder = outer.path().join("model");
    fs::create_dir_all(folder.join(".pending-save"))?;
    fs::write(outer.path().join("other"), "")?;
    fs::write(folder.join(".pending-save/journal.json"), json!({"written": [], "removed": ["../other"]}).to_string())?;
    assert_refused(pair("a", "b")?.save(folder.join("model.safetensors")), &["outside the folder"]);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(outer.path(), folder.join("link"))?;
        let journal = json!({"written": [], "removed": ["later/other"], "renamed": {"link": "later"}});
        fs::write(folder.join(".pending-save/journal.json"), journal.to_string())?;
        assert_refused(pair("a", "b")?.save(folder.join("model.safetensors")), &["outside the folder"]);
    }
    assert!(outer.path().join("other").exists());
    Ok(())
}

#[test]
fn a_save_leaves_the_users_hidden_files_and_gets_past_their_lock() -> Result<()> {
    let folder = tempdir()?;
    fs::create_dir(folder.path().join(".partial-result"))?;
    let as_by_flock = fs::File::open(&folder)?;
    as_by_flock.lock()?;
    pair("a", "b")?.save_to(&folder, &SaveOptions::default().max_shard_size(100))?;
    assert_eq!(
        listed(folder.path())?,
        [".partial-result", "model-00001-of-00001.safetensors", "model.safetensors.index.json"]
    );
    Ok(())
}

#[cfg(unix)]
#[test]
fn a_save_through_a_link_comes_after_a_pending_one() -> Result<()> {
    let folder = tempdir()?;
    let staged = folder.path().join(".pending-save/files");
    fs::create_dir_all(&staged)?;
    write(staged.join("model.safetensors"), &[("pending", 1)])?;
    fs::write(
        staged.with_file_name("journal.json"),
        json!({"written": ["model.safetensors"], "removed": []}).to_string(),
    )?;
    std::os::unix::fs::symlink(
        write(folder.path().join("blob"), &[("old", 1)])?,
        folder.path().join("model.safetensors"),
    )?;
    pair("new", "too")?.save(folder.path().join("model.safetensors"))?;
    assert!(checkpoint::read(&folder, CPU)?.contains_key("new"));
    Ok(())
}
