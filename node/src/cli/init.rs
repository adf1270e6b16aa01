//! `intertie init`.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result, ensure};
use intertie_protocol::{Name, Size};

use super::screen::{Screen, fields};
use crate::config::{Address, Config, Isolation, Listen};
use crate::folder::{Folder, sync};
use crate::store::Store;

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
    #[arg(long, conflicts_with_all = ["cpus", "memory", "gpus", "isolation"])]
    gateway: bool,
    /// CPUs to schedule; 0 makes no pool [default: this machine's]
    #[arg(long, value_name = "N")]
    cpus: Option<u64>,
    /// Memory to schedule [default: this machine's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,
    /// GPUs to schedule [default: this machine's NVIDIA devices]
    #[arg(long, value_name = "N")]
    gpus: Option<u64>,
    /// What runs the jobs
    #[arg(long, default_value = "local", ignore_case = true)]
    backend: Backend,
    /// How guests are kept from the machine
    #[arg(long, default_value = "sandbox", ignore_case = true, value_enum)]
    isolation: Isolation,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Backend {
    /// The daemon's own machine
    Local,
}

fn exact(Size(bytes): Size) -> String {
    let units = [("G", 30), ("M", 20), ("K", 10)].into_iter();
    let (unit, shift) = { units }.find(|(_, shift)| bytes.trailing_zeros() >= *shift).unwrap_or(("B", 0));
    format!("{}{unit}", bytes >> shift)
}

/// One that is free for both TCP and QUIC.
fn free_port(address: SocketAddr) -> std::io::Result<SocketAddr> {
    let pick = || UdpSocket::bind(TcpListener::bind(address)?.local_addr()?)?.local_addr();
    (0..16).find_map(|_| pick().ok()).map_or_else(pick, Ok)
}

impl Init {
    pub(super) fn run(self, folder: &Folder, screen: Screen) -> Result<()> {
        let place = folder.path().display();
        let taken = [folder.config(), folder.keys(), folder.store()].iter().any(|path| path.exists());
        ensure!(!taken, "{place} already holds a site; name another folder with --dir");
        let Backend::Local = self.backend;
        let mut listen = self.listen.0;
        if listen.port() == 0 {
            listen = free_port(listen).with_context(|| format!("cannot listen on {listen}"))?;
        }
        let machine = rustix::system::sysinfo();
        let cpus = self
            .cpus
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64));
        let memory =
            self.memory.unwrap_or(Size((machine.totalram * u64::from(machine.mem_unit)) >> 20 << 20));
        let devices = || {
            (0..).take_while(|index| std::path::Path::new(&format!("/dev/nvidia{index}")).exists()).count()
        };
        let gpus = self.gpus.unwrap_or_else(|| devices() as u64);
        let advertise: Vec<_> = self.advertise.iter().map(|address| format!("\"{address}\"")).collect();
        let isolation = if self.isolation == Isolation::None { "none" } else { "sandbox" };
        let pool = format!(
            include_str!("../config/pool.toml"),
            cpus = cpus,
            memory = exact(memory),
            gpus = gpus,
            isolation = isolation
        );
        let has_pool = !self.gateway && cpus > 0;
        let text = format!(
            include_str!("../config/site.toml"),
            name = self.name,
            listen = listen,
            advertise = advertise.join(", "),
            discovery = if self.gateway { "discovery = \"gateway\"" } else { "# discovery = \"on\"" },
            pool = if has_pool { pool.as_str() } else { "" },
        );
        Config::parse(&text, &folder.config()).context("these flags make no sound config")?;

        let create = || -> Result<_> {
            // Other users need the socket, and nothing else: the folders inside are closed to them.
            std::fs::create_dir_all(folder.path().parent().unwrap_or(folder.path()))?;
            std::fs::DirBuilder::new().recursive(true).mode(0o711).create(folder.path())?;
            let identity = folder.create_identity(&self.name, crate::daemon::now())?;
            Store::create(&folder.store())?;
            std::fs::write(folder.config(), &text)?;
            sync(&folder.config())?;
            folder.path().ancestors().take(2).try_for_each(sync)?;
            Ok(identity)
        };
        let id = create().with_context(|| format!("cannot make a site in {place}"))?.key.site();
        let made =
            serde_json::json!({ "name": self.name.as_str(), "id": id.to_string(), "dir": place.to_string() });
        screen.show(&made, |_| {
            fields([
                ("site", Some(format!("{} ({})", self.name, id.short()))),
                (
                    "pool",
                    Some(if has_pool {
                        format!("cpus={cpus},memory={memory},gpus={gpus}")
                    } else {
                        "none".into()
                    }),
                ),
                ("listen", Some(listen.to_string())),
                ("config", Some(folder.config().display().to_string())),
                ("next", Some(format!("intertie --dir {place} serve"))),
            ])
        })
    }
}
