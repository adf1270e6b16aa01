//! Parameter sweeps (OGF GFD.149). One sweep's assignments advance together, nesting multiplies, and siblings add.

use std::collections::BTreeMap;

use intertie_slurm_syntax::indices::MOST_JOBS;

use super::xml::{Node, Swept};
use super::xpath::{self, Target};
use crate::{Fault, fault};

const MOST_TARGETS: usize = 256;
/// The limit on the number of jobs times the size of their description, which counts its elements and its kibibytes of text.
const MOST_WORK: u64 = 50_000_000;

#[derive(Default)]
pub(super) struct Sweeps {
    top: Vec<Sweep>,
    targets: usize,
    /// The lines of sweeps over the contents of files.
    pub(super) over_files: Vec<usize>,
}

struct Sweep {
    assignments: Vec<(Vec<Target>, Values)>,
    nested: Vec<Sweep>,
    jobs: u64,
}

enum Values {
    Listed(Vec<String>),
    /// A loop whose numbers are counted in units of the last decimal. `skipped` has the positions that are left out,
    /// in rising order.
    Loop {
        start: i128,
        step: i128,
        steps: u64,
        decimals: usize,
        skipped: Vec<u64>,
    },
}

fn jobs(sweeps: &[Sweep]) -> u64 {
    sweeps.iter().fold(0, |sum: u64, sweep| sum.saturating_add(sweep.jobs)).max(1)
}

impl Sweeps {
    pub(super) fn read(root: Node, description: Node) -> Result<Self, Fault> {
        let mut all = Self::default();
        all.top = root.all("Sweep").map(|sweep| all.sweep(root, sweep)).collect::<Result<_, _>>()?;
        let size: usize = description.descendants().map(|node| 1 + node.text().len() / 1024).sum();
        match root.all("Sweep").next().map_or(1, Node::line) {
            line if all.count() > MOST_JOBS => fault(
                line,
                format!(
                    "the sweeps make at least {} jobs, and the most is {MOST_JOBS}; split them",
                    all.count()
                ),
            ),
            line if all.count() * size as u64 > MOST_WORK => fault(
                line,
                format!("{} jobs of {size} elements each are too many; split the sweep", all.count()),
            ),
            _ => Ok(all),
        }
    }

    fn sweep(&mut self, root: Node, node: Node) -> Result<Sweep, Fault> {
        let mut assignments: Vec<(_, Values)> = Vec::new();
        for assignment in node.all("Assignment") {
            self.over_files.extend(assignment.all("FileSweep").map(Node::line));
            let mut targets = Vec::new();
            for parameter in assignment.all("DocumentNode").chain(assignment.all("Parameter")) {
                let path = parameter.only("Match")?.unwrap_or(parameter);
                self.targets += 1;
                if self.targets > MOST_TARGETS {
                    return fault(path.line(), "the sweeps have more than 256 parameters");
                }
                targets.push(xpath::select(root, path.text()).or_else(|cause| fault(path.line(), cause))?);
            }
            if targets.is_empty() && assignment.all("FileSweep").next().is_none() {
                return fault(assignment.line(), "this assignment changes nothing; give it a <DocumentNode>");
            }
            let values = Values::read(assignment)?;
            if let Some((_, first)) = assignments.first().filter(|(_, first)| first.count() != values.count())
            {
                return fault(
                    assignment.line(),
                    format!(
                        "this assignment has {} values, and the first of its sweep has {}",
                        values.count(),
                        first.count()
                    ),
                );
            }
            assignments.push((targets, values));
        }
        let nested = node.all("Sweep").map(|sweep| self.sweep(root, sweep)).collect::<Result<Vec<_>, _>>()?;
        match assignments.first().map_or(0, |(_, values)| values.count()) {
            0 => fault(node.line(), "this sweep has no assignment with a value, and makes no job"),
            count => Ok(Sweep { assignments, jobs: count.saturating_mul(jobs(&nested)), nested }),
        }
    }

    pub(super) fn count(&self) -> u64 {
        jobs(&self.top)
    }

    /// Returns the values that the sweeps replace in the job with this index.
    pub(super) fn values(&self, mut index: u64) -> Swept {
        let (mut changes, mut level) = (BTreeMap::<_, Vec<_>>::new(), &self.top[..]);
        while let Some((sweep, rest)) = level.split_first() {
            if index >= sweep.jobs {
                (index, level) = (index - sweep.jobs, rest);
                continue;
            }
            let each = jobs(&sweep.nested);
            for (targets, values) in &sweep.assignments {
                targets.iter().for_each(|target| {
                    changes.entry(&target.place).or_default().push((target, values.at(index / each)))
                });
            }
            (index, level) = (index % each, &sweep.nested);
        }
        // Each substring counts in the text as it was written.
        let apply = |mut changes: Vec<(&Target, String)>| {
            changes.sort_by_key(|(target, _)| target.bytes.start);
            let (mut text, mut done, original) = (String::new(), 0, &changes[0].0.original);
            for (target, value) in &changes {
                text.extend([original.get(done..target.bytes.start).unwrap_or_default(), value]);
                done = done.max(target.bytes.end);
            }
            text + &original[done..]
        };
        changes.into_iter().map(|(place, changes)| (place.clone(), apply(changes))).collect()
    }
}

impl Values {
    fn read(assignment: Node) -> Result<Self, Fault> {
        if let Some(values) = assignment.only("Values")? {
            return Ok(Self::Listed(values.all("Value").map(|value| value.value().into()).collect()));
        }
        let (whole, real) = (assignment.only("LoopInteger")?, assignment.only("LoopDouble")?);
        let Some(node) = whole.or(real) else {
            return fault(assignment.line(), "an assignment needs <Values>, <LoopInteger> or <LoopDouble>");
        };
        let read = |name: &str, usual: &str| node.number(node.attribute(name).unwrap_or(usual));
        let ends = [read("start", "")?, read("end", "")?, read("step", "1")?];
        let decimals = ends
            .iter()
            .map(|number| number.to_string().split_once('.').map_or(0, |(_, digits)| digits.len()))
            .max()
            .unwrap_or(0);
        if decimals > if whole.is_some() { 0 } else { 15 }
            || ends.iter().any(|number| number.abs() > 1e15)
            || ends[2] == 0.0
        {
            return fault(
                node.line(),
                "a loop's numbers are at most 1e15, its step is not 0, and only <LoopDouble> has decimals, up to 15",
            );
        }
        let scaled = |number: f64| format!("{number:.decimals$}").replace('.', "").parse::<i128>().ok();
        let [start, end, step] = ends.map(|number| scaled(number).unwrap_or(0));
        let steps = if (end - start).signum() == -step.signum() {
            0
        } else {
            u64::try_from((end - start) / step + 1).unwrap_or(u64::MAX)
        };
        let mut skipped = Vec::new();
        for exception in node.all("Exception") {
            let offset = scaled(exception.number(exception.text())?)
                .and_then(|value| value.checked_sub(start))
                .filter(|offset| offset % step == 0);
            skipped.extend(
                offset
                    .and_then(|offset| u64::try_from(offset / step).ok())
                    .filter(|position| *position < steps),
            );
        }
        skipped.sort_unstable();
        skipped.dedup();
        Ok(Self::Loop { start, step, steps, decimals, skipped })
    }

    fn count(&self) -> u64 {
        match self {
            Self::Listed(values) => values.len() as u64,
            Self::Loop { steps, skipped, .. } => steps - skipped.len() as u64,
        }
    }

    fn at(&self, index: u64) -> String {
        match self {
            Self::Listed(values) => values[index as usize].clone(),
            Self::Loop { start, step, decimals, skipped, .. } => {
                let mut position = index;
                while let later = index + skipped.partition_point(|skip| *skip <= position) as u64
                    && later != position
                {
                    position = later;
                }
                let value = start + step * i128::from(position);
                let digits = format!("{:01$}", value.unsigned_abs(), decimals + 1);
                let (units, fraction) = digits.split_at(digits.len() - decimals);
                [if value < 0 { "-" } else { "" }, units, if *decimals > 0 { "." } else { "" }, fraction]
                    .concat()
            }
        }
    }
}
