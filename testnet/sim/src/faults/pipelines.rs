//! What a seed picks of arrays, and of jobs that wait for others.

use intertie_core::{ArraySpec, Condition, Dependency, Submission};
use intertie_protocol::{JobId, Span};
use intertie_slurm_syntax::array::{TaskIndices, first_number};
use intertie_slurm_syntax::series::Series;

use super::dice::Dice;
use super::governance::USER;
use super::script::{Act, Script};
use crate::world::Program;

/// The numbers of the stages in a script begin here, above those of all other jobs.
const FIRST: usize = 1_000_000;

/// Makes a condition on a parent.
type Kind = fn(JobId) -> Condition;

/// One job or array of a pipeline.
#[derive(Clone)]
pub struct Stage {
    pub submission: Submission,
    pub array: Option<ArraySpec>,
    /// Each condition, with the number that its parent has in the script.
    pub parents: Vec<(Kind, usize)>,
    pub is_any: bool,
    /// Whether it takes the results of its first parent.
    pub takes_results: bool,
}

impl Stage {
    /// Gives the submission, and what makes it an array. `id_of` finds a parent, and one that was never submitted is left out.
    pub(super) fn resolved(self, id_of: impl Fn(usize) -> Option<JobId>) -> (Submission, Option<ArraySpec>) {
        let Self { mut submission, array, parents, is_any, takes_results } = self;
        let conditions: Vec<_> =
            parents.into_iter().filter_map(|(condition, index)| id_of(index).map(condition)).collect();
        let sources =
            conditions.iter().filter_map(|condition| condition.parent()).take(takes_results.into()).collect();
        submission.request.dependency =
            (!conditions.is_empty()).then(|| Dependency { conditions, is_any, sources }.into());
        (submission, array)
    }
}

/// An array of so many tasks, whose number follows from its number in the script.
pub fn array_of(tasks: u32, index: usize, at_once: Option<u32>) -> ArraySpec {
    let first = first_number(100_000_000 + (index % 8999) as u32 * 100_000, tasks);
    let series =
        Series { name: "sweep".into(), user: USER.into(), first, indices: TaskIndices::counting(tasks).ok() };
    ArraySpec { series, at_once, streams: None, chdir: None, has_lines: false }
}

const CONDITIONS: [Kind; 8] = [
    Condition::Succeeded,
    Condition::Succeeded,
    Condition::Ended,
    Condition::Ended,
    Condition::Failed,
    Condition::Corresponding,
    |parent| Condition::Started(parent, Span::minutes(1)),
    |_| Condition::Singleton,
];

impl Script {
    pub(super) fn draw_pipelines(&mut self, dice: &mut Dice) {
        let (site, mut at) = (dice.0.usize(..self.plans.len()), Span::seconds(20) + dice.span(0..=120));
        for index in FIRST..FIRST + dice.0.usize(2..=8) {
            let account = self.account(dice, site);
            let mut submission = dice.job(index, &self.plans, account, self.transit);
            submission.request.name = Some(format!("stage {}", dice.0.u8(..2)));
            let tasks = dice.chance(0.5).then(|| dice.0.u32(1..=12).pow(2));
            if let Some(tasks) = tasks {
                let runs_for = if tasks > 9 { dice.span(0..=3) } else { dice.span(0..=60) };
                let status = dice.chance(0.3).into();
                submission.task = Program { runs_for, status, ..Program::of(&submission.task) }.task();
                submission.request.hold = dice.chance(0.1);
                for _ in 0..dice.times(3) {
                    self.acts
                        .push((at + dice.span(0..=300), Act::CancelTask(site, index, dice.0.u32(..tasks))));
                }
            }
            let parent =
                |dice: &mut Dice| (CONDITIONS[dice.0.usize(..CONDITIONS.len())], dice.0.usize(FIRST..index));
            let parents = (0..if index > FIRST { dice.times(2) } else { 0 }).map(|_| parent(dice)).collect();
            let array =
                tasks.map(|tasks| array_of(tasks, index, dice.chance(0.3).then(|| dice.0.u32(1..=3))));
            let held = at + dice.span(0..=120);
            if submission.request.hold || dice.chance(0.2) {
                self.acts.extend([
                    (held, Act::Hold(site, index, true)),
                    (held + dice.span(0..=600), Act::Hold(site, index, false)),
                ]);
            }
            if dice.chance(0.1) {
                self.acts.push((at + dice.span(0..=300), Act::Cancel(site, index)));
            }
            let stage = Stage {
                submission,
                array,
                parents,
                is_any: dice.chance(0.2),
                takes_results: dice.chance(0.3),
            };
            self.acts.push((at, Act::Stage(site, stage.into())));
            at = at + dice.span(0..=20);
        }
    }
}
