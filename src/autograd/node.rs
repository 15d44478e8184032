//! The graph of this crate's own ops. It holds the tensors that each op saved, and no others.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::{Result, Tensor, TensorId, bail};
use smallvec::SmallVec;

use super::dropping::drop_without_recursion;
use super::gradient::{Gradient, Term, Terms};
use super::scope::with_recording;
use super::stale::REMEDY;
use super::view::View;
use crate::tensor::{Time, Version, lock, parameters};

/// What a pass does with the graph.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Graph {
    #[default]
    Retain,
    /// Each op drops its saved tensors once it has run.
    Free,
    /// The pass is recorded too, so that its gradients can be differentiated.
    Create,
}

/// An op's backward closure: from the gradients of its outputs to the terms of its inputs' gradients. It gets `None`
/// for each output that no gradient reached.
pub type Backward = Box<dyn Fn(&Context, Vec<Option<Gradient>>) -> Result<Terms> + Send + Sync>;

/// The tensors that an op's backward closures read. Most ops have one or two.
pub type Saved = SmallVec<[Version; 2]>;

/// All that an op keeps for its backward pass.
pub struct Rule {
    pub backward: Backward,
    /// What runs instead in a recorded pass, if `backward` is fused.
    pub when_recorded: Option<Backward>,
    pub saved: Saved,
    /// The op's output, if the backward closures read it.
    pub output: OnceLock<Version>,
}

impl Rule {
    pub fn of_one_output(backward: impl Fn(&Context, Gradient) -> Result<Terms> + Send + Sync + 'static) -> Backward {
        Box::new(move |context, mut gradients| backward(context, gradients.pop().flatten().expect("one has come")))
    }

    pub fn of_view(view: Arc<View>) -> Backward {
        Self::of_one_output(move |_, grad| Ok(vec![Some(Term::OfView { grad, view: view.clone() })]))
    }

    pub fn run(
        &self,
        inputs: &[Edge],
        gradients: Vec<Option<Gradient>>,
        graph: Graph,
        wanted: &dyn Fn(&Edge) -> bool,
    ) -> Result<Terms> {
        // Only `Term::Zero` has come, and a backward pass is linear in its gradients.
        if gradients.iter().all(Option::is_none) {
            return Ok(inputs.iter().map(|_| Some(Term::Zero)).collect());
        }
        let is_recorded = graph == Graph::Create;
        let backward = self.when_recorded.as_ref().filter(|_| is_recorded).unwrap_or(&self.backward);
        with_recording(is_recorded, || backward(&Context { inputs, output: self.output.get(), wanted }, gradients))
    }

    pub fn check_saved(&self, name: &str) -> Result<()> {
        match self.saved.iter().chain(self.output.get()).find(|version| !version.is_current()) {
            Some(stale) => bail!(
                "{name}: a tensor of shape {:?} that its backward pass reads has changed since the forward pass; \
                 {REMEDY}",
                stale.tensor().dims()
            ),
            None => Ok(()),
        }
    }
}

/// What a backward closure may ask about its op and its pass.
pub struct Context<'a> {
    pub inputs: &'a [Edge],
    output: Option<&'a Version>,
    wanted: &'a dyn Fn(&Edge) -> bool,
}

impl Context<'_> {
    /// Whether this pass has a use for the gradient of the input at `index`. False if there is no such input.
    pub fn wants(&self, index: usize) -> bool {
        self.inputs.get(index).is_some_and(self.wanted)
    }

    /// The op's output, untracked.
    pub fn output(&self) -> &Tensor {
        self.output.expect("the op saved its output").tensor()
    }
}

/// Nodes are numbered as they are made, so each comes after its ancestors.
pub type Serial = u64;

/// One output of a node.
pub type OutputId = (Serial, usize);

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(0);

/// No node made so far has this number or a later one.
pub fn next_serial() -> Serial {
    NEXT_SERIAL.load(Ordering::Relaxed)
}

/// One call of an op.
pub struct Node {
    pub name: &'static str,
    pub serial: Serial,
    pub inputs: Vec<Edge>,
    pub output_count: usize,
    /// Whether one of candle's ops is among its ancestors, so that candle has to drive the backward pass.
    pub depends_on_candle_op: bool,
    /// When it ran, if it read a variable.
    read_variables_at: Option<Time>,
    /// The longest chain of nodes that ends here.
    main_chain: Chain,
    /// A second chain, which follows the second-longest input at each join. A running sum lies along it.
    side_chain: Chain,
    /// If the node stands for a view of its one input: that tensor's id, and its window.
    pub view: Option<(TensorId, Arc<View>)>,
    /// `None` once a pass has freed it.
    rule: Mutex<Option<Arc<Rule>>>,
}

/// A node, and the one-element tensor that represents it in candle's graph.
#[derive(Clone)]
pub struct Producer {
    pub node: Arc<Node>,
    pub proxy: Tensor,
}

/// Where the gradient of an input goes.
#[derive(Clone)]
pub enum Edge {
    NoGrad,
    Output {
        producer: Producer,
        index: usize,
    },
    /// A variable, or the output of one of candle's ops.
    Foreign(Tensor),
}

impl Edge {
    pub fn producer(&self) -> Option<&Producer> {
        match self {
            Self::Output { producer, .. } => Some(producer),
            _ => None,
        }
    }

    pub fn output_id(&self) -> Option<OutputId> {
        match self {
            Self::Output { producer, index } => Some((producer.node.serial, *index)),
            _ => None,
        }
    }

    fn variable(&self) -> Option<&Tensor> {
        match self {
            Self::Foreign(tensor) if tensor.is_variable() => Some(tensor),
            _ => None,
        }
    }

    /// Whether it leads to the output of one of candle's ops.
    pub fn is_candle_op(&self) -> bool {
        matches!(self, Self::Foreign(tensor) if !tensor.is_variable())
    }

    pub fn depends_on_candle_op(&self) -> bool {
        self.is_candle_op() || self.producer().is_some_and(|producer| producer.node.depends_on_candle_op)
    }
}

impl Node {
    pub fn new(name: &'static str, inputs: Vec<Edge>, output_count: usize, rule: Arc<Rule>) -> Self {
        // Enumerated, so that two inputs from one node count separately.
        let parents = inputs.iter().filter_map(Edge::producer).enumerate();
        let shortness = |(_, parent): &(usize, &Producer)| Reverse(parent.node.main_chain.length);
        let (place, longest) = parents.clone().min_by_key(shortness).unzip();
        let (_, next_longest) = parents.filter(|&(other, _)| Some(other) != place).min_by_key(shortness).unzip();
        Self {
            name,
            serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed),
            output_count,
            depends_on_candle_op: inputs.iter().any(Edge::depends_on_candle_op),
            read_variables_at: inputs.iter().find_map(Edge::variable).map(|_| Time::now()),
            main_chain: Chain::after(longest, |node| &node.main_chain),
            side_chain: Chain::after(next_longest.or(longest), |node| &node.side_chain),
            view: None,
            rule: Mutex::new(Some(rule)),
            inputs,
        }
    }

    pub fn of_view(base: Edge, id: TensorId, view: View) -> Self {
        let view = Arc::new(view);
        let backward = Rule::of_view(view.clone());
        let rule = Rule { backward, when_recorded: None, saved: Saved::new(), output: OnceLock::new() };
        let mut node = Self::new("view", vec![base], 1, Arc::new(rule));
        node.view = Some((id, view));
        node
    }

    /// The proxies of far ancestors that this node should have as parents, before its inputs'.
    ///
    /// candle sorts a graph by recursion, but never enters a tensor twice. Sent to a far ancestor first, it finds the
    /// rest of a chain mostly done, so its stack grows with the logarithm of the length.
    pub fn far_ancestors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.side_chain, &self.main_chain].into_iter().filter_map(Chain::far_proxy)
    }

    /// Says how old the gradients are that it gives to variables, since a model may have frozen one in the meantime.
    pub fn date_gradients(&self) {
        let Some(time) = self.read_variables_at else { return };
        self.inputs.iter().filter_map(Edge::variable).for_each(|variable| parameters::record_gradient(variable, time));
    }

    /// What the op kept. A pass that frees the graph takes it away.
    pub fn rule(&self, graph: Graph) -> Result<Arc<Rule>> {
        let rule = if graph == Graph::Free { lock(&self.rule).take() } else { lock(&self.rule).clone() };
        let Some(rule) = rule else {
            bail!(
                "{}: an earlier `autograd::backward` freed what this op kept; to go through a graph twice, \
                 use `loss.backward()` or `Accumulator::backward` for all passes but the last",
                self.name
            )
        };
        Ok(rule)
    }
}

/// A node's place on a path through its ancestors.
#[derive(Default)]
struct Chain {
    /// The number of nodes before this one.
    length: usize,
    /// An ancestor on the path. Following these links reaches any other in a logarithmic number of steps.
    skip: Option<Producer>,
    skip_length: usize,
}

impl Chain {
    /// The one that goes on from `parent`'s.
    fn after(parent: Option<&Producer>, chain_of: fn(&Node) -> &Self) -> Self {
        let Some(parent) = parent else { return Self::default() };
        let at_parent = chain_of(&parent.node);
        let length = at_parent.length + 1;
        match at_parent.skip.as_ref().map(|ancestor| chain_of(&ancestor.node)) {
            // Myers' rule: two skips of equal length merge into one, so the lengths count in skew binary.
            Some(at_skip) if at_skip.skip_length == at_parent.skip_length => {
                Self { length, skip: at_skip.skip.clone(), skip_length: 2 * at_parent.skip_length + 1 }
            }
            _ => Self { length, skip: Some(parent.clone()), skip_length: 1 },
        }
    }

    fn far_proxy(&self) -> Option<&Tensor> {
        const FAR: usize = 16;
        self.skip.as_ref().filter(|_| self.skip_length >= FAR).map(|ancestor| &ancestor.proxy)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let skips = [self.main_chain.skip.take(), self.side_chain.skip.take()];
        let inputs = std::mem::take(&mut self.inputs);
        let rule = lock(&self.rule).take();
        drop_without_recursion((inputs, skips, rule));
    }
}

/// The nodes from `first` on that `ends` depend on, with `ends` themselves, in the order in which they were made.
pub fn ancestors_since(first: Serial, ends: impl IntoIterator<Item = Arc<Node>>) -> Vec<Arc<Node>> {
    let mut found = BTreeMap::new();
    let mut open = Vec::from_iter(ends);
    while let Some(node) = open.pop() {
        if node.serial >= first && found.insert(node.serial, node.clone()).is_none() {
            open.extend(node.inputs.iter().filter_map(Edge::producer).map(|producer| producer.node.clone()));
        }
    }
    found.into_values().collect()
}
