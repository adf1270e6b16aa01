//! `intertie guests` and `intertie guest`.

use anyhow::Result;
use intertie_api_types::guests::{Dismissal, GuestView};
use intertie_api_types::site::Problem;
use intertie_api_types::states::GuestStatus;
use intertie_protocol::Size;

use super::client::{Client, Id};
use crate::screen::{Screen, clipped, or_dash, short, table, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// End a guest that runs, take away its booking, or delete the results of one that has ended
    Cancel {
        /// From `intertie guests`
        #[arg(required_unless_present = "banned", conflicts_with = "banned")]
        contract: Option<Id>,
        /// Every guest whose site, VO, group or user the rules now ban
        #[arg(long)]
        banned: bool,
        /// For the guest's user
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

fn listing(guests: &[GuestView]) -> String {
    let row = |guest: &GuestView| {
        let kind = if guest.kind == "job" { String::new() } else { format!(" {}", guest.kind) };
        vec![
            short(&guest.contract),
            clipped(&guest.user),
            guest.site.clone(),
            guest.vo.clone(),
            format!("{}{kind}{}", guest.state, if guest.banned { ", banned" } else { "" }),
            guest.cpus.to_string(),
            or_dash(guest.disk_bytes.map(Size::roughly)),
            guest.hosts.clone().unwrap_or_else(|| format!("{} of {}", guest.nodes, guest.pool)),
            or_dash(guest.batch_job.as_ref()),
            or_dash(guest.start.as_deref().map(when)),
            or_dash(guest.agreement.as_deref().map(short)),
        ]
    };
    let headings = [
        "contract",
        "user",
        "site",
        "vo",
        "state",
        "cpus",
        "disk",
        "nodes",
        "batch job",
        "start",
        "agreement",
    ];
    table(&headings, guests.iter().map(row))
}

pub(super) fn list(client: &Client, screen: Screen) -> Result<()> {
    screen.show(&client.get(&["guests"], &[])?, |guests: &Vec<GuestView>| match guests.len() {
        0 => "No guest runs or is booked here.".into(),
        _ => listing(guests),
    })
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let Self::Cancel { contract, reason, .. } = self;
        let dismissal = Dismissal { reason };
        let cancel = |id: &str| client.post::<GuestView>(&["guests", id, "cancel"], &dismissal);
        if let Some(id) = contract {
            return screen.show(&cancel(&id.0)?, |guest| listing(std::slice::from_ref(guest)));
        }
        let mut ended = Vec::new();
        for guest in client
            .get::<Vec<GuestView>>(&["guests"], &[])?
            .iter()
            .filter(|guest| guest.banned && guest.state != GuestStatus::Ended)
        {
            match cancel(&guest.contract) {
                // It has ended by itself in the meantime.
                Err(error)
                    if error.downcast_ref::<Problem>().is_some_and(|problem| problem.code == "missing") => {}
                result => ended.push(result?),
            }
        }
        screen.show(
            &ended,
            |ended| if ended.is_empty() { "No banned guest is here.".into() } else { listing(ended) },
        )
    }
}
