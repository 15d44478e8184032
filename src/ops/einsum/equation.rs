//! The notation of `einsum`.

use candle_core::{Result, Tensor, bail};

/// What names a dimension. The order is that of an output that the equation leaves out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Label {
    /// One of those that `...` stands for, counted back from −1 for the last.
    Ellipsis(isize),
    Letter(char),
}

/// The label of each dimension of each operand, and of the output.
pub struct Equation {
    pub inputs: Vec<Vec<Label>>,
    pub output: Vec<Label>,
}

impl Equation {
    pub fn parse(text: &str, operands: &[&Tensor]) -> Result<Self> {
        let (left, right) = text.split_once("->").map_or((text, None), |(left, right)| (left, Some(right)));
        let terms = Vec::from_iter(left.split(','));
        if terms.len() != operands.len() {
            bail!("einsum: {text:?} has {} operands, but {} were given", terms.len(), operands.len())
        }
        let input = |(term, operand): (&&str, &&Tensor)| {
            let labels = labels(term, |letters| operand.rank().saturating_sub(letters))?;
            if labels.len() != operand.rank() {
                bail!("einsum: {term:?} doesn't fit shape {:?}", operand.dims())
            }
            Ok(labels)
        };
        let inputs: Vec<Vec<Label>> = terms.iter().zip(operands).map(input).collect::<Result<_>>()?;

        let all = inputs.concat();
        let is_unnamed = |label: &&Label| matches!(label, Label::Ellipsis(_));
        let unnamed = inputs.iter().map(|labels| labels.iter().filter(is_unnamed).count()).max().unwrap_or(0);
        let Some(right) = right else {
            let is_kept = |label: &&Label| is_unnamed(label) || all.iter().filter(|other| other == label).count() == 1;
            let output = std::collections::BTreeSet::from_iter(all.iter().filter(is_kept).copied());
            return Ok(Self { inputs, output: output.into_iter().collect() });
        };
        let output = labels(right, |_| unnamed)?;
        if (0..output.len()).any(|place| !all.contains(&output[place]) || output[..place].contains(&output[place])) {
            bail!("einsum: each letter of the output of {text:?} must come once there, and belong to an operand")
        }
        Ok(Self { inputs, output })
    }
}

/// `unnamed` takes the number of letters, and gives that of the dimensions which `...` stands for.
fn labels(term: &str, unnamed: impl Fn(usize) -> usize) -> Result<Vec<Label>> {
    let letters = |text: &str| {
        let label = |letter: char| match letter.is_ascii_alphabetic() {
            true => Ok(Label::Letter(letter)),
            false => bail!("einsum: {term:?} may have only letters, spaces and one \"...\", but has {letter:?}"),
        };
        text.chars().filter(|&letter| letter != ' ').map(label).collect::<Result<Vec<_>>>()
    };
    let Some((before, after)) = term.split_once("...") else { return letters(term) };
    let (before, after) = (letters(before)?, letters(after)?);
    let between = (-(unnamed(before.len() + after.len()) as isize)..0).map(Label::Ellipsis);
    Ok(before.into_iter().chain(between).chain(after).collect())
}
