//! `intertie reservation`.

use anyhow::Result;
use intertie_api_types::component::Component;
use intertie_api_types::reservations::{
    NewReservation, NewSublease, PortionView, ReservationView, Resize, Revoking, SubleaseView,
};
use intertie_protocol::{Credits, Size, Span};

use super::asked::seconds;
use super::client::{Client, Id};
use super::moment::Moment;
use super::reserve::book;
use crate::screen::{Screen, fields, or_dash, short, table, tell, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List your reservations that are not over
    List {
        /// Those that are over too
        #[arg(long)]
        all: bool,
    },
    /// Show a reservation and its parts
    Show { id: Id },
    /// Make it end later, on the same nodes
    Extend {
        id: Id,
        /// How much later, such as 2h
        #[arg(long, value_name = "DURATION")]
        by: Span,
    },
    /// Make it end sooner, or give back CPUs
    Shrink {
        id: Id,
        /// How much sooner, such as 2h
        #[arg(long, value_name = "DURATION", required_unless_present = "cpus")]
        by: Option<Span>,
        /// The CPUs that it keeps
        #[arg(long, value_name = "N")]
        cpus: Option<u64>,
    },
    /// End it now, with all that is in it
    Cancel { id: Id },
    /// Give a part of it to a VO group, or print a sublease for another site
    Sublet(Sublet),
    /// Keep a sublease from being taken up
    Revoke {
        id: Id,
        /// Its id from `reservation show`, the partner that it is for, or its line [default: all of the reservation's]
        sublease: Option<String>,
        /// Also end what the partner has taken up, with the jobs in it
        #[arg(long)]
        now: bool,
    },
    /// Take up another site's sublease
    Accept {
        sublease: String,
        /// The VO or group that it is charged to [default: your token's, or this site's own]
        #[arg(long, value_name = "GROUP")]
        vo: Option<String>,
        /// The most credits that it may cost
        #[arg(long, value_name = "CREDITS")]
        max_price: Option<Credits>,
    },
}

#[derive(clap::Args)]
pub(super) struct Sublet {
    id: Id,
    /// The group whose members may use it
    #[arg(long, value_name = "GROUP", required_unless_present = "to", conflicts_with = "to")]
    vo: Option<String>,
    /// The partner that may take it up
    #[arg(long, value_name = "SITE")]
    to: Option<String>,
    /// CPUs in all
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    cpus: u64,
    /// Memory in all [default: in proportion to the CPUs]
    #[arg(long, value_name = "SIZE", visible_alias = "mem")]
    memory: Option<Size>,
    /// GPUs in all
    #[arg(long, value_name = "N")]
    gpus: Option<u64>,
    /// From when [default: as soon as it can]
    #[arg(long, value_name = "TIME")]
    start: Option<Moment>,
    /// How long [default: to the reservation's end]
    #[arg(long, value_name = "DURATION")]
    time: Option<Span>,
    /// From the reservation's part at this site
    #[arg(long, value_name = "SITE")]
    at: Option<String>,
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let change = |id: &Id, action, body: &Resize| {
            screen.show(&client.post(&["reservations", &id.0, action], body)?, details)
        };
        match self {
            Self::List { all } => {
                let mut reservations: Vec<ReservationView> = client.list("reservations")?;
                reservations.retain(|one| all || !one.is_over());
                screen.show(&reservations, |all| listing(all))
            }
            Self::Show { id } => screen.show(&client.get(&["reservations", &id.0], &[])?, details),
            Self::Extend { id, by } => change(&id, "extend", &Resize { by_s: Some(seconds(by)), cpus: None }),
            Self::Shrink { id, by, cpus } => change(&id, "shrink", &Resize { by_s: by.map(seconds), cpus }),
            Self::Cancel { id } => change(&id, "cancel", &Resize::default()),
            Self::Sublet(sublet) => sublet.run(client, screen),
            Self::Revoke { id, sublease, now } => {
                let after: ReservationView =
                    client.post(&["reservations", &id.0, "revocations"], &Revoking { sublease, now })?;
                if !now && after.subleases.iter().any(|one| one.revoked && one.taken_up) {
                    tell("What has been taken up goes on to its end. --now ends it at once.");
                }
                screen.show(&after, details)
            }
            Self::Accept { sublease, vo, max_price } => {
                let max_price = max_price.map(|price| price.0 as u64);
                book(
                    client,
                    NewReservation { sublease: Some(sublease), vo, max_price, ..NewReservation::default() },
                    screen,
                )
            }
        }
    }
}

impl Sublet {
    fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let (cpus, memory_bytes, gpus, at) =
            (Some(self.cpus), self.memory.map(|size| size.0), self.gpus, self.at);
        let (start, time_s) = (self.start.map(|moment| moment.0), self.time.map(seconds));
        let Some(to) = self.to else {
            let (vo, within) = (self.vo, Some(self.id.0));
            let asked = NewReservation {
                vo,
                within,
                cpus,
                memory_bytes,
                gpus,
                at,
                start,
                time_s,
                ..NewReservation::default()
            };
            return book(client, asked, screen);
        };
        let asked = NewSublease {
            to,
            size: Component { cpus, memory_bytes, gpus, at, ..Component::default() },
            start,
            time_s,
        };
        screen.show(
            &client.post(&["reservations", &self.id.0, "subleases"], &asked)?,
            |one: &SubleaseView| {
                let (cpus, start, end) = (one.size.cpus, when(&one.start), when(&one.end));
                tell(&format!(
                    "This offers {cpus} CPUs from {start} to {end}, and holds nothing until it is taken up."
                ));
                tell(&format!("At {}, run `intertie reservation accept` with this line:", one.to));
                one.sublease.clone()
            },
        )
    }
}

pub(super) fn credits(price: u64) -> String {
    Credits(price.into()).to_string()
}

fn listing(reservations: &[ReservationView]) -> String {
    if reservations.is_empty() {
        return "No reservations. Try `intertie availability --cpus 4`, and then `intertie reserve`.".into();
    }
    let row = |one: &ReservationView| {
        let parts: Vec<_> =
            one.parts.iter().map(|part| format!("{} {}", part.site, part.size.cpus)).collect();
        let [start, end] = [&one.start, &one.end].map(|time| or_dash(time.as_deref().map(when)));
        let (profile, name) = (or_dash(one.profile.as_ref()), or_dash(one.name.as_ref()));
        vec![
            short(&one.id),
            one.state.to_string(),
            one.user.clone(),
            one.group.clone(),
            start,
            end,
            parts.join(", "),
            profile,
            name,
        ]
    };
    table(
        &["id", "state", "user", "group", "start", "end", "cpus", "profile", "name"],
        reservations.iter().map(row),
    )
}

pub(super) fn portions(parts: &[PortionView]) -> String {
    let row = |(rank, part): (usize, &PortionView)| {
        let size = [
            part.size.nodes.to_string(),
            part.size.cpus.to_string(),
            Size(part.size.memory_bytes).to_string(),
        ];
        let facts = [part.state.to_string(), when(&part.end), short(&part.contract)];
        [rank.to_string(), part.site.clone(), part.pool.to_string()]
            .into_iter()
            .chain(size)
            .chain(facts)
            .collect()
    };
    table(
        &["part", "site", "pool", "nodes", "cpus", "memory", "state", "until", "contract"],
        parts.iter().enumerate().map(row),
    )
}

pub(super) fn details(one: &ReservationView) -> String {
    let head = fields([
        ("reservation", Some(short(&one.id))),
        ("name", one.name.clone()),
        ("state", Some(one.state.to_string())),
        ("reason", one.reason.clone()),
        ("holder", Some(format!("{} of {}", one.user, one.group))),
        ("within", one.within.as_deref().map(short)),
        ("sublet by", one.sublet_by.clone()),
        ("profile", one.profile.as_ref().map(ToString::to_string)),
        ("start", one.start.as_deref().map(when)),
        ("end", one.end.as_deref().map(when)),
        ("price", (one.price > 0).then(|| format!("{} credits", credits(one.price)))),
    ]);
    let parts = (!one.parts.is_empty()).then(|| portions(&one.parts));
    let subleases = (!one.subleases.is_empty()).then(|| subleases(&one.subleases));
    [Some(head), parts, subleases].into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}

fn subleases(all: &[SubleaseView]) -> String {
    let row = |one: &SubleaseView| {
        let state = match (one.revoked, one.taken_up) {
            (false, false) => "offered",
            (false, true) => "taken up",
            (true, false) => "revoked",
            (true, true) => "revoked, and still taken up",
        };
        vec![
            short(&one.id),
            one.to.clone(),
            one.size.cpus.to_string(),
            when(&one.start),
            when(&one.end),
            state.into(),
        ]
    };
    table(&["sublease", "to", "cpus", "from", "until", "state"], all.iter().map(row))
}
