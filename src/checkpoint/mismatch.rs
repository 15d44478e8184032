//! Explains why a strict load fails, and suggests the rules that would fix it.

use std::collections::{HashMap, HashSet};

use super::load_options::{LoadOptions, LoadRule};
use super::load_report::LoadReport;
use super::matching::Matching;
use super::names::is_first_factor;
use super::quantized;
use super::renaming::{best_prefixes, commonest};
use super::source::Source;
use crate::config::{PathPattern, listing};
use crate::tensor::Named;

/// Names with more parts are not looked into.
const MOST_PARTS: usize = 16;
const MOST_RULES_IN_A_HINT: usize = 4;

pub fn explain(matching: &Matching, source: &Source, targets: &[Named], options: &LoadOptions) -> String {
    let hints = hints(matching, source, targets, options);
    hints.iter().fold(describe_mismatches(matching), |text, hint| format!("{text}\n  hint: {hint}"))
}

pub fn describe_mismatches(matching: &Matching) -> String {
    let LoadReport { missing, unexpected, mismatched, .. } = &matching.report;
    let describe =
        |(name, [file, model]): (_, &[_; 2])| format!("{name} is {file:?} in the file and {model:?} in the model");
    let shapes = Vec::from_iter(mismatched.iter().zip(&matching.wrong_shapes).map(describe));

    let mut text = "the checkpoint does not fit the model".to_owned();
    for (kind, names) in [("missing", missing), ("unexpected", unexpected), ("wrong shape", &shapes)] {
        if !names.is_empty() {
            text += &format!("\n  {} {kind}: {}", names.len(), listing(names));
        }
    }
    text
}

fn hints(matching: &Matching, source: &Source, targets: &[Named], options: &LoadOptions) -> Vec<String> {
    let report = &matching.report;
    if let Some(hint) = quantized::hint(&report.unexpected) {
        return vec![hint];
    }
    let mut hints = Vec::new();
    let mismatch_count = matching.mismatch_count();
    let fixed_by = |rule: LoadRule| {
        let mut options = options.clone();
        options.rules.push(rule);
        Matching::new(source, targets, &options)
            .map_or(0, |retry| mismatch_count.saturating_sub(retry.mismatch_count()))
    };
    let fixed_by_preset = fixed_by(LoadRule::Transformers);
    if fixed_by_preset > 0 {
        hints.push(format!("starting from LoadOptions::transformers() would mend {fixed_by_preset} of these"));
    }

    let missing = as_strs(&report.missing);
    let unexpected = as_strs(&report.unexpected);
    if unexpected.iter().any(|name| is_first_factor(name)) {
        hints.push("it holds LoRA adapters: call `lora::attach` first, or give PEFT's folder to `lora::load`".into());
        return hints;
    }
    match best_renaming(&unexpected, &missing) {
        // A pair that matches fixes two mismatches, and only one if their shapes differ.
        Some((rule, count)) if fixed_by(rule.clone()) > count => {
            hints.push(format!("LoadOptions' {rule} would match {count} more"));
        }
        _ => hints.extend(hints_for_unpaired(matching, targets)),
    }
    hints.extend(hints_for_shapes(matching));

    let idle = report.rules.iter().filter(|rule| rule.did_nothing()).map(|rule| rule.rule.clone());
    if let Some(calls) = calls(idle) {
        hints.push(format!("{calls} matched nothing"));
    }
    hints
}

/// Rules that let the unexpected and the missing tensors pass, and touch no other.
fn hints_for_unpaired(matching: &Matching, targets: &[Named]) -> Vec<String> {
    let report = &matching.report;
    let mut hints = Vec::new();

    // `ignore` matches a name as the file has it too.
    let in_file = matching.candidates.iter().flatten().map(|candidate| candidate.name_in_file);
    let in_use = Vec::from_iter(targets.iter().map(|(name, _)| name.as_str()).chain(in_file));
    let ignore = patterns(&as_strs(&report.unexpected), &in_use).into_iter().map(LoadRule::Ignore);
    if let Some(calls) = calls(ignore) {
        hints.push(format!("if the model has no use for them, add LoadOptions' {calls}"));
    }

    let found = Vec::from_iter(report.loaded.iter().chain(&report.mismatched).map(String::as_str));
    let allow = patterns(&as_strs(&report.missing), &found).into_iter().map(LoadRule::AllowMissing);
    if let Some(calls) = calls(allow) {
        hints.push(format!("if they are to be learnt anew, add LoadOptions' {calls}"));
    }
    hints
}

fn hints_for_shapes(matching: &Matching) -> Vec<String> {
    let report = &matching.report;
    let mut hints = Vec::new();
    let is_flipped = |[file, model]: &[Vec<usize>; 2]| file.len() == 2 && file.iter().rev().eq(model);
    let shapes = report.mismatched.iter().zip(&matching.wrong_shapes);
    let (flipped, resized): (Vec<_>, Vec<_>) = shapes.partition(|(_, shapes)| is_flipped(shapes));

    let transpose = flipped.iter().map(|(name, _)| LoadRule::Transpose(by_its_ending(name)));
    if let Some(calls) = calls(transpose) {
        hints.push(format!(
            "LoadOptions' {calls} would fit them; a square matrix fits either way, so see that those are named too"
        ));
    }

    let resized = Vec::from_iter(resized.iter().map(|(name, _)| name.as_str()));
    let renew = patterns(&resized, &as_strs(&report.loaded)).into_iter().take(MOST_RULES_IN_A_HINT / 2);
    let renew = renew.flat_map(|pattern| [LoadRule::Ignore(pattern.clone()), LoadRule::AllowMissing(pattern)]);
    if let Some(calls) = calls(renew) {
        hints.push(format!("to learn them anew in their new shapes, add LoadOptions' {calls}"));
    }
    hints
}

fn as_strs(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

/// The first few different rules, as chained calls.
fn calls(rules: impl Iterator<Item = LoadRule>) -> Option<String> {
    let mut seen = HashSet::new();
    let calls = rules.map(|rule| format!("{:.400}", rule.to_string())).filter(|call| seen.insert(call.clone()));
    calls.take(MOST_RULES_IN_A_HINT).reduce(|chain, call| format!("{chain}.{call}"))
}

/// The renaming that pairs up the most names, and how many.
fn best_renaming(unexpected: &[&str], missing: &[&str]) -> Option<(LoadRule, usize)> {
    let (prefixes, prefix_count) = best_prefixes(unexpected, missing, MOST_PARTS);
    let by_surroundings: HashMap<_, _> = missing.iter().flat_map(|name| parts_in_place(name)).collect();
    let swap = |(surroundings, part)| Some((part, *by_surroundings.get(&surroundings)?));
    let (swaps, swap_count) = commonest(unexpected.iter().flat_map(|name| parts_in_place(name)).filter_map(swap));
    if swap_count > prefix_count {
        swaps.first().map(|&(from, to)| (LoadRule::RenamePart(from.into(), to.into()), swap_count))
    } else {
        prefixes.first().map(|&(from, to)| (LoadRule::Rename(from.into(), to.into()), prefix_count))
    }
}

/// Each part of a name that isn't a number, with what is before it and after it.
fn parts_in_place(name: &str) -> impl Iterator<Item = ((&str, &str), &str)> {
    let starts = std::iter::once(0).chain(name.match_indices('.').map(|(dot, _)| dot + 1));
    let parts = starts.zip(name.split('.')).take(MOST_PARTS).filter(move |(_, part)| !is_number(part) && *part != name);
    parts.map(move |(start, part)| ((&name[..start], &name[start + part.len()..]), part))
}

fn is_number(part: &str) -> bool {
    part.parse::<u64>().is_ok()
}

/// A few short patterns that match the first of `names`, and none of `others`.
fn patterns(names: &[&str], others: &[&str]) -> Vec<String> {
    let mut patterns = Vec::new();
    let mut unmatched = names.to_vec();
    while patterns.len() < MOST_RULES_IN_A_HINT
        && let Some(&name) = unmatched.first()
    {
        let paths = name.match_indices('.').take(MOST_PARTS).map(|(dot, _)| &name[..dot]).chain([name]);
        let spares_others = |pattern: &String| {
            let pattern = PathPattern::new(pattern);
            !others.iter().any(|other| pattern.matches(other))
        };
        let mut candidates = paths.flat_map(|path| [for_every_number(path), path.to_owned()]);
        let pattern = candidates.find(spares_others).unwrap_or_else(|| name.to_owned());
        let compiled = PathPattern::new(&pattern);
        unmatched.retain(|&other| other != name && !compiled.matches(other));
        patterns.push(pattern);
    }
    patterns
}

fn for_every_number(path: &str) -> String {
    Vec::from_iter(path.split('.').map(|part| if is_number(part) { "*" } else { part })).join(".")
}

/// `*.c_fc.weight` for `h.0.mlp.c_fc.weight`.
fn by_its_ending(name: &str) -> String {
    name.rmatch_indices('.').nth(1).map_or_else(|| name.to_owned(), |(dot, _)| format!("*{}", &name[dot..]))
}
