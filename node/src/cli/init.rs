//! `intertie init`.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use intertie_backend::{Found, Kind, User};
use intertie_host::files::sync;
use intertie_protocol::{Amount, Name, Size};
use intertie_slurm_syntax::hostlist;
use intertie_store::Store;

use super::pools::{self, NewPool, line};
use crate::config::{Address, Isolation, Listen, Loaded, Names, SeveralNodes};
use crate::folder::Folder;
use crate::ganglia;
use crate::screen::{Screen, fields};

#[derive(clap::Args)]
pub(super) struct Init {
    /// What partners call this site; its VO has the same name
    name: Name,
    /// The address to listen on; port 0 picks a free one now
    #[arg(long, default_value = "0.0.0.0:7401", value_name = "IP:PORT")]
    listen: Listen,
    /// Where partners reach this site, if not at the listening address; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Vec<Address>,
    /// Make a site without a pool, which passes jobs between two federations and keeps their members apart
    #[arg(long, conflicts_with_all = ["cpus", "memory", "gpus", "isolation", "backend"])]
    gateway: bool,
    /// CPUs to schedule on a node; 0 makes no pool [default: all]
    #[arg(long, value_name = "N")]
    cpus: Option<u64>,
    /// Memory to schedule on a node [default: all]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// GPUs to schedule on a node [default: all]
    #[arg(long, value_name = "N")]
    gpus: Option<u64>,
    /// What starts the jobs; a batch system is asked for its nodes
    #[arg(long, default_value = Kind::LOCAL.word, ignore_case = true, value_parser = backends())]
    backend: Kind,
    /// With Slurm: Unix users to lease to guests that run outside the sandbox, such as guest[01-16]
    #[arg(long, value_name = "USERS")]
    accounts: Option<Names>,
    /// With --accounts: what becomes of a guest of several nodes, which no sandbox can span [default: refuse]
    #[arg(long, ignore_case = true, value_enum, requires = "accounts")]
    several_nodes: Option<SeveralNodes>,
    /// With a batch system: the folder for its jobs' files, which Slurm's nodes must share
    #[arg(long, value_name = "PATH")]
    spool: Option<PathBuf>,
    /// A gmond or gmetad that reports on the nodes
    #[arg(long, value_name = "HOST:PORT")]
    ganglia: Option<Address>,
    /// How guests are kept from the machine
    #[arg(long, default_value = "sandbox", ignore_case = true, value_enum)]
    isolation: Isolation,
}

/// One that is free for both TCP and QUIC.
fn free_port(address: SocketAddr) -> std::io::Result<SocketAddr> {
    let pick = || UdpSocket::bind(TcpListener::bind(address)?.local_addr()?)?.local_addr();
    (0..16).find_map(|_| pick().ok()).map_or_else(pick, Ok)
}

fn backends() -> impl TypedValueParser<Value = Kind> {
    let words = Kind::ALL.iter().map(|kind| PossibleValue::new(kind.word).help(kind.help));
    PossibleValuesParser::new(words)
        .map(|word| Kind::named(&word).expect("clap lets only these words through"))
}

fn word(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

impl Init {
    fn this_machine(&self) -> Vec<NewPool> {
        let machine = ganglia::this_machine();
        let size = Amount {
            cpus: self.cpus.or(machine.cpus).unwrap_or(1),
            memory: self
                .memory
                .map(|size| size.0)
                .or(machine.memory_bytes.map(|bytes| bytes >> 20 << 20))
                .unwrap_or(0),
            gpus: self.gpus.unwrap_or_else(|| intertie_runner::wrapper::gpus::devices::all().len() as u64),
        };
        let kind = Found { host: machine.name, size, ..Found::default() };
        Vec::from_iter((!self.gateway && size.cpus > 0).then_some(NewPool {
            name: "main".into(),
            kind,
            hosts: vec![],
            speed: machine.speed_mhz,
        }))
    }

    /// The pools, the lines under `[backend]`, and the batch system's nodes.
    fn find_pools(&self, folder: &Folder) -> Result<(Vec<NewPool>, String, Vec<Found>)> {
        let readings =
            self.ganglia.as_ref().map(|address| ganglia::fetch(&address.to_string())).transpose()?;
        let (kind, is_root) = (self.backend, User::own().uid == 0);
        let mut lines = vec![line("kind", Some(kind.word), "")];
        let config = kind
            .batch_system
            .and_then(|access| std::env::var_os(access.config_variable))
            .map(std::path::absolute)
            .transpose()?;
        let user = ["intertie-guest", "nobody"]
            .into_iter()
            .find_map(User::named)
            .filter(|_| kind.is_batch() && is_root);
        // Root's own folder is closed to the users that jobs run as.
        let is_closed =
            folder.path().ancestors().skip(1).flat_map(std::fs::metadata).any(|above| above.mode() & 1 == 0);
        let elsewhere = || {
            format!("/var/spool/intertie/{}-{}", self.name, hex::encode(intertie_host::random::<4>())).into()
        };
        let spool = self.spool.clone().or_else(|| {
            (is_closed && is_root && (user.is_some() || self.accounts.is_some())).then(elsewhere)
        });
        if let Some(spool) = spool.as_ref().filter(|_| self.spool.is_none()) {
            crate::screen::tell(&format!(
                "other users cannot enter the site's folder, so the spool is {}; Slurm's nodes must share it",
                spool.display()
            ));
        }
        let text = |path: &Option<PathBuf>| path.as_ref().map(|path| path.to_string_lossy().into_owned());
        let named = [
            ("config", text(&config)),
            ("spool", text(&spool.map(std::path::absolute).transpose()?)),
            ("user", user.as_ref().map(|user| user.name.clone())),
            ("accounts", self.accounts.as_ref().map(|names| hostlist::compress(&names.0))),
        ];
        lines.extend(
            named.into_iter().filter(|(_, value)| value.is_some()).map(|(key, value)| line(key, value, "")),
        );
        if !kind.is_batch() {
            return Ok((self.this_machine(), lines.join("\n"), vec![]));
        }
        let tools = kind.tools(config, user.unwrap_or_else(User::own));
        let (nodes, may_reserve) =
            intertie_backend::discover(kind, tools).context("cannot ask the batch system for its nodes")?;
        ensure!(
            !nodes.is_empty(),
            "the batch system lists no node that could run this program; start its nodes first"
        );
        lines.extend(
            (kind.reserves && !may_reserve)
                .then(|| "# An operator of Slurm's may turn this on.\nreservations = false".into()),
        );
        let [cpus, memory, gpus] =
            [self.cpus, self.memory.map(|size| size.0), self.gpus].map(|most| most.unwrap_or(u64::MAX));
        let used = |node: &Found| {
            let size = node.size.zip(Amount { cpus, memory, gpus }, u64::min);
            match self.memory.filter(|_| node.is_memory_guessed) {
                Some(Size(memory)) => {
                    Found { size: Amount { memory, ..size }, is_memory_guessed: false, ..node.clone() }
                }
                None => Found { size, ..node.clone() },
            }
        };
        Ok((
            pools::group(nodes.iter().map(used).collect(), &readings.unwrap_or_default()),
            lines.join("\n"),
            nodes,
        ))
    }

    pub(super) fn run(self, folder: &Folder, screen: Screen) -> Result<()> {
        let place = folder.path().display();
        if folder.path().metadata().is_ok_and(|made| made.mode() & 0o022 == 0) {
            folder.require_owner()?;
        }
        // Keys without a config are a site that is being brought back.
        let kept = folder.keys().exists().then(|| folder.identity()).transpose()?;
        let taken = folder.config().exists() || kept.is_none() && folder.store().exists();
        ensure!(!taken, "{place} already holds a site; name another folder with --dir");
        if let Some(name) = kept.as_ref().map(|identity| &identity.key.certificate().name) {
            ensure!(
                *name == self.name,
                "{place} holds the keys of the site {name}; use that name, or another folder"
            );
            crate::screen::tell(
                "the keys that are here are kept, and the site will catch up from its partners",
            );
        }
        let (pools, backend, nodes) = self.find_pools(folder)?;
        let mut listen = self.listen.0;
        if listen.port() == 0 {
            listen = free_port(listen).with_context(|| format!("cannot listen on {listen}"))?;
        }
        let advertise: Vec<_> = self.advertise.iter().map(|address| format!("\"{address}\"")).collect();
        if self.accounts.is_some() && self.several_nodes.is_none() && self.isolation == Isolation::Sandbox {
            crate::screen::tell(
                "no guest gets a leased account until a pool has `several_nodes = \"account\"`, which lets it leave the sandbox",
            );
        }
        let several_nodes = if self.backend.leases_accounts {
            format!(
                "# With \"account\", a guest of several nodes runs outside the sandbox, under one of the `accounts`.\n{}\n",
                line("several_nodes", self.several_nodes.map(word), "\"refuse\"")
            )
        } else {
            String::new()
        };
        let text = format!(
            include_str!("../config/site.toml"),
            time_zone = jiff::tz::TimeZone::system().iana_name().unwrap_or("UTC"),
            name = self.name,
            listen = listen,
            advertise = advertise.join(", "),
            discovery = if self.gateway { "discovery = \"gateway\"" } else { "# discovery = \"on\"" },
            backend = backend,
            ganglia = line("ganglia", self.ganglia.as_ref().map(Address::to_string), "\"localhost:8649\""),
            pool =
                pools.iter().map(|pool| pool.toml(self.isolation.word(), &several_nodes)).collect::<String>(),
        );
        let is_root = User::own().uid == 0;
        let loaded = Loaded::parse(text.clone(), &folder.config(), is_root, intertie_host::clock::now())
            .context("these flags make no sound config")?;

        let create = || -> Result<_> {
            // Other users need the socket, and nothing else: the folders inside are closed to them.
            std::fs::create_dir_all(folder.path().parent().unwrap_or(folder.path()))?;
            std::fs::DirBuilder::new().recursive(true).mode(0o711).create(folder.path())?;
            let identity = kept
                .clone()
                .map_or_else(|| folder.create_identity(&self.name, intertie_host::clock::now()), Ok)?;
            if !folder.store().exists() {
                let store = Store::create(&folder.store())?;
                kept.iter().try_for_each(|_| super::maintenance::doubt(&store, vec![]))?;
            }
            let profiles = folder.path().join("profiles");
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&profiles)?;
            let script = profiles.join("private-network");
            std::fs::write(&script, include_str!("../config/private-network.sh"))?;
            std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755))?;
            if !nodes.is_empty() {
                loaded.roster.following(&loaded.written.pools, &nodes, false).write(folder.path())?;
            }
            std::fs::write(folder.config(), &text)?;
            sync(&folder.config())?;
            folder.path().ancestors().take(2).try_for_each(sync)?;
            Ok(identity)
        };
        let id = create().with_context(|| format!("cannot make a site in {place}"))?.key.site();
        let made =
            serde_json::json!({ "name": self.name.as_str(), "id": id.to_string(), "dir": place.to_string() });
        screen.show(&made, |_| {
            let site = [
                ("site", Some(format!("{} ({})", self.name, id.short()))),
                ("pool", pools.is_empty().then(|| "none".into())),
            ];
            fields(site.into_iter().chain(pools.iter().map(|pool| ("pool", Some(pool.summary())))).chain([
                ("listen", Some(listen.to_string())),
                ("config", Some(folder.config().display().to_string())),
                ("next", Some(format!("{}, and then intertie doctor", folder.start_command()))),
            ]))
        })
    }
}
