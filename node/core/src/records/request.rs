//! What a user asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use intertie_policy::{Demand, Traits};
use intertie_protocol::{Blob, Feature, Hash, InputTree, JobId, Name, Pool, Shape, SiteId, Span, Time, VoId};
use serde::{Deserialize, Serialize};

use super::coallocation::{CoallocationSpec, Reserve};
use super::dependency::Dependency;

/// What a user asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub user: String,
    pub vo: VoId,
    pub group: String,
    /// Whether a token, and not the charter, made the user a member.
    pub by_token: bool,
    /// Whether the job must be confined at home too, because its user is no admin.
    pub confined: bool,
    pub name: Option<String>,
    pub demand: Demand,
    pub traits: Traits,
    pub duration: Span,
    /// The only site that may run the job, if the user has named a site.
    pub at: Option<SiteId>,
    /// Whether partners may pass the job on to further sites.
    pub transit: bool,
    /// The most that the job may cost if it uses all its time, in millionths of a credit.
    pub top_price: Option<u64>,
    /// Whether the job may start again after it was lost or preempted.
    pub rerun: bool,
    pub inputs: Option<Blob>,
    pub deliveries: Vec<Delivery>,
    /// If this is set, the request is a co-allocation, which is booked for a set start.
    pub coallocation: Option<Box<CoallocationSpec>>,
    /// Whether the job gets a sandbox at home wherever a sandbox is available, even if its user is an admin.
    pub is_isolated: bool,
    /// The features that the job's task needs of a host.
    pub features: Vec<Feature>,
    /// The number of nine digits that the job sees as `SLURM_JOB_ID`. The job's id begins with those digits.
    pub number: Option<u32>,
    /// The earliest time at which the job may start.
    pub begin: Option<Time>,
    /// Whether the job is held from its submission on.
    pub hold: bool,
    pub personal: Option<Box<Personal>>,
    /// The bytes that the job books on its host's disk, besides its inputs.
    pub disk: Option<u64>,
    pub dependency: Option<Box<Dependency>>,
    /// The trees that the job sees read-only. Its task says where.
    pub trees: Vec<Blob>,
    pub input_tree: Option<InputTree>,
    /// The modules that its pool must share.
    pub modules: Vec<String>,
    /// Whether it connects to other machines.
    pub has_outbound: bool,
}

impl Request {
    /// Returns a request from an admin without a name, which may run at any site and has no files.
    pub fn simple(vo: VoId, group: String, demand: Demand, duration: Span) -> Self {
        let (user, name, at, inputs) = Default::default();
        Self {
            user,
            vo,
            group,
            by_token: false,
            confined: false,
            name,
            demand,
            duration,
            at,
            transit: false,
            top_price: None,
            rerun: false,
            inputs,
            traits: Traits::default(),
            deliveries: vec![],
            coallocation: None,
            is_isolated: false,
            features: vec![],
            number: None,
            begin: None,
            hold: false,
            personal: None,
            disk: None,
            dependency: None,
            trees: vec![],
            input_tree: None,
            modules: vec![],
            has_outbound: false,
        }
    }

    /// The kind of GPU that the job must get, in a pool whose nodes have several kinds.
    pub(crate) fn gpu_kind(&self, pool: &Pool, shape: Shape) -> Option<Name> {
        self.traits.gpu_kind(pool).filter(|_| shape.each.gpus > 0)
    }

    pub fn binding(&self) -> Binding {
        self.personal.as_ref().map_or(Binding::Portable, |personal| personal.binding)
    }

    /// The Unix user whose rights the job has at home, or under whose name it goes into the batch system.
    pub fn uid(&self) -> Option<u32> {
        self.personal.as_ref()?.uid
    }

    pub fn mandate(&self) -> Option<Hash> {
        self.personal.as_ref()?.mandate
    }

    pub fn slurm_id(&self) -> Option<SlurmId> {
        self.personal.as_ref()?.slurm_id
    }
}

/// What ties a job to its user's own account and files at home.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Personal {
    /// The Unix user, if the site can act as that user for this job.
    pub uid: Option<u32>,
    /// Names the file in which the user's command has described the job's folder.
    pub mandate: Option<Hash>,
    pub binding: Binding,
    /// Whether the site writes the results into the submit folder when the job ends.
    pub is_delivered: bool,
    /// The hash of the submit folder's path and the script. It tells a retry from another job where the inputs cannot, since
    /// they are whatever the folder held.
    pub script: Option<Hash>,
    /// Options of `sbatch`, such as the account, for when a portable job runs in the home Slurm.
    pub batch_options: Vec<String>,
    /// The id under which Slurm has the script, if Slurm gets the script as it is.
    pub slurm_id: Option<SlurmId>,
    /// The scripts that this job depends on, if Slurm gets its script as it is.
    pub after: After,
}

/// Whether a job may leave its home site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Portable,
    /// The job runs at home, as its user and in its own folder.
    Home,
    /// The job runs at home as with [`Self::Home`], and Slurm has its script as it is.
    Slurm,
}

/// Where a job file wants one of its results. The user's own command writes it there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Delivery {
    pub from: Origin,
    pub to: String,
    /// Whether it follows what is there; else whether it may replace that.
    pub append: bool,
    pub overwrite: bool,
}

impl Delivery {
    /// Cuts each path that `cuts` selects down to its file name, so that it stays in the folder that is fetched into. Paths
    /// that differed before still differ afterwards. Returns a map from each old path to its new path.
    pub fn keep_names_only(all: &mut [Self], cuts: impl Fn(&Path) -> bool) -> BTreeMap<String, String> {
        let (cut, kept): (Vec<_>, Vec<_>) = all.iter_mut().partition(|one| cuts(Path::new(&one.to)));
        let mut taken: BTreeSet<_> = kept.iter().map(|one| one.to.clone()).collect();
        let mut renamed = BTreeMap::new();
        for one in cut {
            let free_name = |old: &String| {
                let mut name = Path::new(old)
                    .file_name()
                    .map_or("output".into(), |name| name.to_string_lossy().into_owned());
                while !taken.insert(name.clone()) {
                    name = format!("{name}.{}", taken.len() + 1);
                }
                name
            };
            one.to = renamed.entry(one.to.clone()).or_insert_with_key(free_name).clone();
        }
        renamed
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Stdout,
    Stderr,
    /// One of the task's outputs.
    Output(String),
}

/// What Slurm's commands call a job, such as `77`, or one task of an array, such as `77_3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlurmId {
    /// The id of the job, or of the whole array.
    pub job: u32,
    pub index: Option<u32>,
}

impl SlurmId {
    /// The id of the array, if this id names a task of an array.
    pub fn array(self) -> Option<u32> {
        self.index.map(|_| self.job)
    }
}

impl fmt::Display for SlurmId {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{}", self.job)?;
        self.index.iter().try_for_each(|index| write!(to, "_{index}"))
    }
}

impl FromStr for SlurmId {
    type Err = std::num::ParseIntError;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (job, index) = text.split_once('_').map_or((text, None), |(job, index)| (job, Some(index)));
        Ok(Self { job: job.parse()?, index: index.map(str::parse).transpose()? })
    }
}

/// The scripts that a script's dependency names. Slurm judges the dependency. The site only keeps the dependent script from
/// taking quota that these scripts still need.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct After {
    pub scripts: Vec<SlurmId>,
    /// Whether the dependency is met by any one of the scripts, and does not need all of them.
    pub is_any: bool,
}

impl Request {
    /// Whether the job may go to an opportunistic pool. A bundle is not run again as a whole, so it has the feature instead.
    pub(crate) fn may_yield(&self) -> bool {
        (self.rerun || self.features.contains(&Feature::Eviction)) && self.coallocation.is_none()
    }

    pub fn reserve(&self) -> Option<&Reserve> {
        self.coallocation.as_ref()?.reserve.as_ref()
    }

    /// The reservation that the request goes into.
    pub fn within(&self) -> Option<JobId> {
        self.coallocation.as_ref()?.within
    }

    /// The trees that the job sees read-only, and that of its inputs.
    pub fn all_trees(&self) -> impl Iterator<Item = Blob> {
        self.trees.iter().copied().chain(self.input_tree.map(|inputs| inputs.tree))
    }

    /// The bytes of the job's inputs and trees.
    pub(crate) fn input_bytes(&self) -> u64 {
        self.inputs.into_iter().chain(self.all_trees()).fold(0, |sum, blob| sum.saturating_add(blob.size))
    }
}
