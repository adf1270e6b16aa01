//! What a backend declares of itself. Other code asks these questions, and never which backend it is.

/// What a backend can do.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The word for it in `site.toml`, in the API and in the site's `backend` file. It never changes once released.
    pub word: &'static str,
    /// What `intertie init --help` says of it, if its word does not say enough.
    pub help: Option<&'static str>,
    /// How to reach its batch system. Without one, jobs run on the daemon's own machine.
    pub batch_system: Option<Access>,
    /// Whether one job can have several of its nodes.
    pub spans_nodes: bool,
    /// Whether it can reserve nodes for a later time.
    pub reserves: bool,
    /// Whether guests can run under leased accounts.
    pub leases_accounts: bool,
    /// Whether pools and VOs can name partitions and a QOS.
    pub has_partitions: bool,
    /// Whether users hand it their sbatch scripts as they are, so that jobs have Slurm's ids.
    pub takes_scripts: bool,
    /// Whether it takes no jobs that root submits.
    pub refuses_root: bool,
    /// Whether it chooses the account that a job runs under, so that no VO can have its own.
    pub chooses_account: bool,
    /// Whether it copies a job's files to the node and back. Otherwise the nodes share the spool with the daemon.
    pub transfers_files: bool,
    /// Whether its records say why it has ended a job.
    pub(crate) explains_endings: bool,
    /// What an admin can do if jobs may use more CPUs than they book. It is `None` if that is left to the batch system.
    pub cpu_limit_remedy: Option<&'static str>,
}

/// How a batch system is named and reached.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// Its name in messages.
    pub(crate) name: &'static str,
    /// The environment variable that names its config.
    pub config_variable: &'static str,
    /// A command with which an admin can see that it answers.
    pub status_command: &'static str,
}

impl Capabilities {
    /// A backend starts from this, and names only what it adds.
    pub(crate) const fn none(word: &'static str) -> Self {
        Self {
            word,
            help: None,
            batch_system: None,
            spans_nodes: false,
            reserves: false,
            leases_accounts: false,
            has_partitions: false,
            takes_scripts: false,
            refuses_root: false,
            chooses_account: false,
            transfers_files: false,
            explains_endings: false,
            cpu_limit_remedy: None,
        }
    }

    pub fn is_batch(&self) -> bool {
        self.batch_system.is_some()
    }

    /// Returns its name in messages.
    pub fn name(&self) -> &'static str {
        self.batch_system.map_or("this machine", |access| access.name)
    }
}
