//! What is left of the limits that Slurm's waiting jobs share: those of its accounting, and its licences.
//!
//! Slurm names a limit as a job's reason only once the limit is reached. Until then, every task of an array seems to wait for
//! room, however few of them may run.

use std::collections::BTreeMap;

use super::Slurm;
use super::jobs::Job;
use super::text::{Fields, quantity, resource};
use super::view::View;
use crate::User;
use crate::system::Stage;

/// A limit on running jobs is treated as one on a resource of this name, of which each job has one.
const JOBS: &str = "jobs";

/// Whose jobs share a limit. Slurm's names for these begin with `Grp`, end with `PU`, and end with `PA`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Sharing {
    All,
    User,
    Account,
}

/// The limits of one QOS or association, each as a list such as `jobs=5,cpu=64`.
type Lists = Vec<(Sharing, String)>;

fn list(sharing: Sharing, jobs: &str, resources: &str) -> (Sharing, String) {
    (sharing, format!("{JOBS}={jobs},{resources}"))
}

struct Qos {
    /// Whether it comes before the QOS of the partition.
    is_first: bool,
    /// Whether its limits on resources are percentages of the cluster, which are not worked out here.
    is_relative: bool,
    /// The associations' limits on resources are multiplied by this.
    factor: Option<f64>,
    lists: Lists,
}

/// The limits in Slurm's accounting.
#[derive(Default)]
pub(super) struct Accounting {
    /// By account, user and partition. The user and the partition may be empty.
    associations: BTreeMap<[String; 3], Lists>,
    parents: BTreeMap<String, String>,
    qos: BTreeMap<String, Qos>,
}

impl Accounting {
    /// What `sacctmgr` does not answer counts as no limit.
    pub(super) fn read(slurm: &Slurm, cluster: &str) -> Self {
        let show = |question: &[&str]| {
            slurm
                .run(&[&["sacctmgr", "--noheader", "--parsable2", "show"], question].concat())
                .unwrap_or_default()
        };
        let mut all = Self::default();
        let fields = "format=Account,User,Partition,ParentName,GrpJobs,GrpTRES,MaxJobs";
        for row in show(&["assoc", &format!("cluster={cluster}"), fields]).lines() {
            if let [account, user, partition, parent, jobs, resources, own_jobs] =
                Vec::from_iter(row.split('|'))[..]
            {
                // An account's `MaxJobs` is only the default for its users, and their rows repeat it.
                let own_jobs = if user.is_empty() { "" } else { own_jobs };
                let lists = vec![list(Sharing::All, jobs, resources), list(Sharing::User, own_jobs, "")];
                all.associations.insert([account, user, partition].map(Into::into), lists);
                all.parents
                    .extend((user.is_empty() && !parent.is_empty()).then(|| (account.into(), parent.into())));
            }
        }
        let fields = "format=Name,Flags,LimitFactor,GrpJobs,GrpTRES,MaxJobsPU,MaxTRESPU,MaxJobsPA,MaxTRESPA";
        for row in show(&["qos", fields]).lines() {
            if let [name, flags, factor, ref pairs @ ..] = Vec::from_iter(row.split('|'))[..] {
                let lists =
                    [Sharing::All, Sharing::User, Sharing::Account].into_iter().zip(pairs.as_chunks().0);
                let lists =
                    lists.map(|(sharing, [jobs, resources])| list(sharing, jobs, resources)).collect();
                let (is_first, is_relative) = (flags.contains("OverPartQOS"), flags.contains("Relative"));
                let factor = factor.parse().ok().filter(|factor| *factor > 0.0);
                all.qos.insert(name.into(), Qos { is_first, is_relative, factor, lists });
            }
        }
        all
    }

    /// The association under which a job of the user with this name runs. One for its partition comes first.
    fn association(&self, job: &Job, user: &str) -> Option<(&[String; 3], &Lists)> {
        let found = |partition: &str| {
            self.associations.get_key_value(&[&job.account, user, partition].map(String::from))
        };
        found(job.partitions.first()?).or_else(|| found(""))
    }

    /// An account and those above it.
    fn lineage<'a>(&'a self, account: &'a String) -> impl Iterator<Item = &'a String> {
        std::iter::successors(Some(account), |account| self.parents.get(*account))
            .take(self.parents.len() + 1)
    }
}

/// The jobs that count against a limit. They have all that is set here.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Scope<'a> {
    qos: Option<&'a String>,
    account: Option<&'a String>,
    /// Their account is this one or lies below it.
    ancestor: Option<&'a String>,
    association: Option<&'a [String; 3]>,
    uid: Option<u32>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Limit<'a> {
    /// At most so much of a resource.
    Accounted(Scope<'a>, &'a str, u64),
    Licence(String),
}

pub(super) struct Limits<'a> {
    slurm: &'a Slurm,
    accounting: &'a Accounting,
    view: &'a View,
    jobs: &'a [Job],
    /// The free licences by their names, once a job has asked for one.
    licences: Option<BTreeMap<String, u64>>,
    indices: BTreeMap<Limit<'a>, usize>,
    /// What is left of each limit that a job draws on.
    pub(super) left: Vec<u64>,
}

fn asked(job: &Job, name: &str) -> u64 {
    if name == JOBS {
        1
    } else {
        resource(&job.tres, name).and_then(|text| quantity(name, text)).unwrap_or(0)
    }
}

impl<'a> Limits<'a> {
    pub(super) fn new(slurm: &'a Slurm, accounting: &'a Accounting, view: &'a View, jobs: &'a [Job]) -> Self {
        Self { slurm, accounting, view, jobs, licences: None, indices: BTreeMap::new(), left: vec![] }
    }

    /// The limits that a waiting job would draw on, as indices into `left`, and how much it would take of each.
    pub(super) fn draws(&mut self, job: &'a Job, licences: &[(String, u64)]) -> Vec<(usize, u64)> {
        let licences = licences.iter().map(|(name, count)| (Limit::Licence(name.clone()), *count));
        let limits = self.accounted(job).into_iter().chain(licences);
        limits.map(|(limit, count)| (self.index_of(limit), count)).collect()
    }

    /// Where a QOS has a limit of one kind on a resource, Slurm ignores that of the other QOS and of the associations.
    fn accounted(&self, job: &'a Job) -> Vec<(Limit<'a>, u64)> {
        let Accounting { associations, qos, .. } = self.accounting;
        // The limits depend on the partition, and it is not known which of several the job will get.
        let [partition] = &job.partitions[..] else { return vec![] };
        let mut names: Vec<_> = self.qos_of(partition).into_iter().chain([&job.qos]).collect();
        if qos.get(&job.qos).is_some_and(|own| own.is_first) {
            names.reverse();
        }
        let factor = names.iter().find_map(|name| qos.get(*name)?.factor);
        let of_qos = |name| Some((Scope { qos: Some(name), ..Scope::default() }, &qos.get(name)?.lists));
        let mut sources: Vec<_> = names.into_iter().filter_map(of_qos).collect();
        let user = (!associations.is_empty()).then(|| User::with_id(job.uid)).flatten();
        sources.extend(user.and_then(|user| self.accounting.association(job, &user.name)).map(
            |(key, lists)| (Scope { association: Some(key), uid: Some(job.uid), ..Scope::default() }, lists),
        ));
        sources.extend(self.accounting.lineage(&job.account).filter_map(|account| {
            let lists = associations.get(&[account.clone(), String::new(), String::new()])?;
            Some((Scope { ancestor: Some(account), ..Scope::default() }, lists))
        }));

        let (mut limits, mut settled) = (Vec::new(), Vec::new());
        for (source, lists) in sources {
            for (sharing, list) in lists {
                let scope = match sharing {
                    Sharing::All => source,
                    Sharing::User => Scope { uid: Some(job.uid), ..source },
                    Sharing::Account => Scope { account: Some(&job.account), ..source },
                };
                let items = list.split(',').filter_map(|item| item.split_once('='));
                for (name, most) in items.filter_map(|(name, text)| Some((name, quantity(name, text)?))) {
                    // Slurm counts a node once however many jobs share it, so the jobs' nodes cannot be added up.
                    if name != "node" && asked(job, name) > 0 && !settled.contains(&(*sharing, name)) {
                        let most = match source.qos {
                            _ if name == JOBS => most,
                            Some(own) if qos[own].is_relative => u64::MAX,
                            Some(_) => most,
                            None => factor.map_or(most, |factor| (most as f64 * factor) as u64),
                        };
                        limits.push((Limit::Accounted(scope, name, most), asked(job, name)));
                        settled.extend(source.qos.map(|_| (*sharing, name)));
                    }
                }
            }
        }
        limits
    }

    fn qos_of(&self, partition: &str) -> Option<&'a String> {
        self.view.partition(Some(partition))?.qos.as_ref()
    }

    fn counts(&self, job: &Job, scope: &Scope) -> bool {
        let has_qos = |qos: &String| {
            job.qos == *qos || job.partitions.iter().any(|name| self.qos_of(name) == Some(qos))
        };
        matches!(job.record.stage, Stage::Active(_))
            && scope.uid.is_none_or(|uid| job.uid == uid)
            && scope.account.is_none_or(|name| job.account == *name)
            && scope.association.is_none_or(|key| self.accounting.association(job, &key[1]).is_some_and(|own| own.0 == key))
            && scope.qos.is_none_or(has_qos)
            && scope.ancestor.is_none_or(|name| self.accounting.lineage(&job.account).any(|one| one == name))
            // A guest that goes gives back what it holds of a limit.
            && job.contract.is_none_or(|_| scope.uid.is_some())
    }

    fn index_of(&mut self, limit: Limit<'a>) -> usize {
        if let Some(index) = self.indices.get(&limit) {
            return *index;
        }
        let left = match &limit {
            Limit::Accounted(scope, name, most) => {
                let running = self.jobs.iter().filter(|job| self.counts(job, scope));
                running.fold(*most, |left, job| left.saturating_sub(asked(job, name)))
            }
            Limit::Licence(name) => {
                let free = self.licences.get_or_insert_with(|| free_licences(self.slurm));
                free.get(name).copied().unwrap_or(u64::MAX)
            }
        };
        self.indices.insert(limit, self.left.len());
        self.left.push(left);
        self.left.len() - 1
    }
}

fn free_licences(slurm: &Slurm) -> BTreeMap<String, u64> {
    let free = |fields: Fields| Some((fields.get("LicenseName")?.into(), fields.number("Free")?));
    slurm.show("licenses").unwrap_or_default().lines().map(Fields::of).filter_map(free).collect()
}
