//! Dependencies as users write them, in Slurm's syntax.

use std::collections::{BTreeMap, BTreeSet};

use intertie_api_types::jobs::{NUMBER_DIGITS, NewJob};
use intertie_core::{Binding, Condition, Dependency, Job, Site};
use intertie_protocol::{JobId, Span};
use intertie_slurm_syntax::dependency::{self, Kind};

use super::Failure;
use super::access::Caller;
use super::finding::{array_numbered, find, known_to_slurm};
use crate::daemon::Daemon;
use crate::tokens::Right;

/// The most ids that one list may name. The tasks of an array count once if it names them all.
const MOST_NAMED: usize = 20_000;

/// An array's number stands for all its tasks. A shorter number is an id of Slurm's, and never the beginning of another.
fn parent(daemon: &Daemon, caller: &Caller, typed: &str) -> Result<JobId, Failure> {
    let number = typed.parse().ok().filter(|_| typed.len() <= NUMBER_DIGITS);
    match number.map(|number| (number, array_numbered(daemon, caller, number))) {
        Some((_, Some(array))) => Ok(array.id),
        Some((number, None)) if typed.len() < NUMBER_DIGITS => known_to_slurm(daemon, caller, number).ok_or_else(|| {
            Failure::missing(format!("the dependency names Slurm's job {number}, which you have not submitted through this site"))
        }),
        _ => find(daemon, caller, Right::Create, typed),
    }
}

/// A dependency whose parents have been found, with the tasks that it names one by one.
#[derive(Clone)]
pub(super) struct Named {
    /// Each kind of condition, with its parents and the delay after each.
    terms: Vec<(Kind, Vec<(JobId, Span)>)>,
    is_any: bool,
    sources: Vec<JobId>,
}

pub(super) fn named(daemon: &Daemon, caller: &Caller, job: &NewJob) -> Result<Option<Named>, Failure> {
    let list = dependency::read(job.dependency.as_deref().unwrap_or_default()).map_err(Failure::invalid)?;
    if list.terms.iter().map(|(_, ids)| ids.len()).sum::<usize>().max(job.input_from.len()) > MOST_NAMED {
        return Err(Failure::invalid(format!("a dependency may name {MOST_NAMED} ids")));
    }
    let found =
        |(id, minutes): &(String, u32)| Ok((parent(daemon, caller, id)?, Span::minutes((*minutes).into())));
    let term =
        |(kind, ids): &(Kind, Vec<_>)| Ok((*kind, ids.iter().map(found).collect::<Result<_, Failure>>()?));
    let terms: Vec<_> = list.terms.iter().map(term).collect::<Result<_, Failure>>()?;
    let sources: Vec<_> =
        job.input_from.iter().map(|id| parent(daemon, caller, id.trim())).collect::<Result<_, _>>()?;
    Ok((!terms.is_empty() || !sources.is_empty()).then_some(Named { terms, is_any: list.is_any, sources }))
}

/// Puts an array in place of its tasks where all of them are named, as they are when `submit`'s output is passed on.
fn as_arrays(site: &Site, ids: impl Iterator<Item = JobId>) -> BTreeMap<JobId, JobId> {
    let mut tasks = BTreeMap::<JobId, BTreeSet<JobId>>::new();
    for (array, task) in ids.filter_map(|id| Some((site.job(id)?.of_array()?, id))) {
        tasks.entry(array).or_default().insert(task);
    }
    let count = |array| site.job(array).and_then(|job| Some(job.array()?.spec.series.count() as usize));
    tasks.retain(|array, named| count(*array) == Some(named.len()));
    tasks.into_iter().flat_map(|(array, named)| named.into_iter().map(move |task| (task, array))).collect()
}

impl Named {
    pub(super) fn into_dependency(self, site: &Site, binding: Binding) -> Result<Box<Dependency>, Failure> {
        let mut conditions = Vec::new();
        for (kind, parents) in self.terms {
            let arrays = if self.is_any {
                BTreeMap::new()
            } else {
                as_arrays(site, parents.iter().map(|(id, _)| *id))
            };
            let condition = |(id, delay): (JobId, Span)| {
                let id = arrays.get(&id).copied().unwrap_or(id);
                match kind {
                    Kind::After => Condition::Started(id, delay),
                    Kind::AfterOk => Condition::Succeeded(id),
                    Kind::AfterAny => Condition::Ended(id),
                    Kind::AfterNotOk => Condition::Failed(id),
                    Kind::AfterCorr => Condition::Corresponding(id),
                    Kind::Singleton => Condition::Singleton,
                }
            };
            conditions.extend(
                parents
                    .into_iter()
                    .map(condition)
                    .chain((kind == Kind::Singleton).then_some(Condition::Singleton)),
            );
        }
        conditions.dedup();
        let arrays = as_arrays(site, self.sources.iter().copied());
        let mut seen = BTreeSet::new();
        let sources = self.sources.into_iter().map(|id| arrays.get(&id).copied().unwrap_or(id));
        let sources: Vec<_> = sources.filter(|id| seen.insert(*id)).collect();
        let parents = conditions
            .iter()
            .filter(|condition| !matches!(condition, Condition::Started(..)))
            .filter_map(|condition| condition.parent())
            .filter(|_| !sources.is_empty());
        let of_parent = |id| {
            site.job(id).and_then(|job| job.request.dependency).map(|own| own.sources).unwrap_or_default()
        };
        let covered: BTreeSet<_> =
            parents.take(Dependency::MOST).flat_map(|id| of_parent(id).into_iter().chain([id])).collect();
        for id in sources.iter().take(Dependency::MOST) {
            check_source(site.job(*id).as_ref(), binding)?;
            if !covered.contains(id) && self.is_any {
                return Err(Failure::invalid(
                    "--input-from needs its job to be over, so it does not go with a dependency that has `?`",
                ));
            }
            conditions.extend((!covered.contains(id)).then_some(Condition::Succeeded(*id)));
        }
        Ok(Dependency { conditions, is_any: self.is_any, sources }.into())
    }
}

fn check_source(source: Option<&Job>, binding: Binding) -> Result<(), Failure> {
    if binding != Binding::Portable {
        return Err(Failure::invalid(
            "--input-from is for a portable job; a home-bound one reads your own folders, and needs only --after",
        ));
    }
    match source.filter(|job| job.request.binding() != Binding::Portable) {
        Some(job) => Err(Failure::invalid(format!(
            "job {} is home-bound, so the site has none of its results to pass on; submit it with --portable",
            job.id.short()
        ))),
        None => Ok(()),
    }
}

/// Writes a dependency as it can be typed.
pub(super) fn in_words(dependency: &Dependency) -> String {
    let words = dependency.conditions.iter().map(|condition| match *condition {
        Condition::Started(id, Span::ZERO) => format!("after:{}", id.short()),
        Condition::Started(id, delay) => format!("after:{}+{}", id.short(), delay.0 / 60_000),
        Condition::Succeeded(id) => format!("afterok:{}", id.short()),
        Condition::Ended(id) => format!("afterany:{}", id.short()),
        Condition::Failed(id) => format!("afternotok:{}", id.short()),
        Condition::Corresponding(id) => format!("aftercorr:{}", id.short()),
        Condition::Singleton => "singleton".into(),
    });
    words.collect::<Vec<_>>().join(if dependency.is_any { "?" } else { "," })
}
