//! `intertie reserve`, and the flags that it shares with `intertie availability`.

use anyhow::{Result, ensure};
use intertie_api_types::component::Component;
use intertie_api_types::reservations::NewReservation;
use intertie_protocol::{Credits, Name, Size, Span};
use intertie_slurm_syntax::constraint;

use super::asked::{part, seconds};
use super::client::Client;
use super::moment::Moment;
use super::reservation::details;
use crate::screen::Screen;

#[derive(clap::Args)]
pub(super) struct Wanted {
    /// CPUs in all; or a range such as 8-12, of which it gets as many as fit at its start
    #[arg(long, value_name = "N", value_parser = range, required_unless_present = "part")]
    cpus: Option<(u64, u64)>,
    /// Nodes to spread them over evenly [default: as few as will do]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Memory in all, such as 4G [default: in proportion to the CPUs]
    #[arg(long, value_name = "SIZE", visible_alias = "mem")]
    memory: Option<Size>,
    /// GPUs in all
    #[arg(long, value_name = "N")]
    gpus: Option<u64>,
    /// A fixed part of a split reservation, such as cpus=8,at=south; may be repeated
    #[arg(long, value_name = "AMOUNTS", value_parser = part, requires = "split", conflicts_with_all = ["cpus", "nodes", "memory", "gpus"])]
    part: Vec<Component>,
    /// How long, such as 8h [default: the site's `default_time`]
    #[arg(long, value_name = "DURATION")]
    time: Option<Span>,
    /// Exactly then: now, +2h, "tomorrow 09:00" or 2027-03-01T09:00Z [default: as soon as it fits]
    #[arg(long, value_name = "TIME")]
    start: Option<Moment>,
    /// As soon as it fits, from --start or from now, and no later than this
    #[arg(long, value_name = "TIME")]
    start_by: Option<Moment>,
    /// Only at this site
    #[arg(long, value_name = "SITE")]
    at: Option<String>,
    /// Let it take several sites, all for one start
    #[arg(long)]
    split: bool,
    /// Have it set up as a cluster of this kind
    #[arg(long, value_name = "NAME")]
    profile: Option<Name>,
    /// Attributes that its pools must have, such as nvme or (a|b)&c
    #[arg(long, value_name = "ATTRIBUTES", value_parser = |text: &str| constraint::read(text).map(Box::new))]
    constraint: Option<Box<constraint::Sets>>,
    /// The VO or group that it is charged to [default: your token's, or this site's own]
    #[arg(long, value_name = "GROUP")]
    vo: Option<String>,
    /// Also at sites that partners pass jobs on to
    #[arg(long)]
    transit: bool,
    /// The most credits that it may cost
    #[arg(long, value_name = "CREDITS")]
    max_price: Option<Credits>,
}

#[derive(clap::Args)]
pub(super) struct Reserve {
    #[command(flatten)]
    wanted: Wanted,
    /// A label for listings
    #[arg(long)]
    name: Option<String>,
    /// Makes a retry safe: the same key gives the same reservation, never a second one
    #[arg(long)]
    key: Option<String>,
}

fn range(text: &str) -> Result<(u64, u64)> {
    let (least, most) = text.split_once('-').or(text.split_once("..")).unwrap_or((text, text));
    let (least, most) = (least.trim().parse()?, most.trim().parse()?);
    ensure!((1..=most).contains(&least), "write at least 1, and in a range the smaller number first");
    Ok((least, most))
}

impl Wanted {
    pub(super) fn request(self) -> NewReservation {
        NewReservation {
            vo: self.vo,
            cpus: self.cpus.map(|(_, most)| most),
            least_cpus: self.cpus.filter(|(least, most)| least < most).map(|(least, _)| least),
            nodes: self.nodes,
            memory_bytes: self.memory.map(|size| size.0),
            gpus: self.gpus,
            parts: self.part,
            constraint: self.constraint.map(|sets| *sets).unwrap_or_default(),
            time_s: self.time.map(seconds),
            start: self.start.map(|moment| moment.0),
            start_by: self.start_by.map(|moment| moment.0),
            at: self.at,
            split: self.split,
            transit: self.transit,
            max_price: self.max_price.map(|price| price.0 as u64),
            profile: self.profile,
            ..NewReservation::default()
        }
    }
}

impl Reserve {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        book(client, NewReservation { name: self.name, key: self.key, ..self.wanted.request() }, screen)
    }
}

pub(super) fn book(client: &Client, mut asked: NewReservation, screen: Screen) -> Result<()> {
    asked.key.get_or_insert_with(|| hex::encode(intertie_host::random::<16>()));
    screen.show(&client.submit("reservations", &asked)?, details)
}
