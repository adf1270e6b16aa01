//! `intertie vo`.

mod file;
mod roster;
mod usage;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use intertie_api_types::agreements::{Lent, NewTerms, TermsChange};
use intertie_api_types::vos::{Amendment, ChangeView, HeirView, NewVo, VoView};
use intertie_protocol::{Name, Span};

use super::client::Client;
use crate::screen::{Screen, fields, short, table, when};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Make a VO, with you as its manager and member, and this site as its keeper
    Create { name: Name },
    /// List the VOs that this site knows
    List,
    /// Show a VO's sites, groups and people
    Show { vo: String },
    /// End a VO for good; its running jobs finish
    Dissolve { vo: String },
    /// Add or remove a group
    #[command(subcommand)]
    Group(Edit<Group>),
    /// Say who may submit to a group
    #[command(subcommand)]
    Member(Members),
    /// Say who manages a group and all beneath it
    #[command(subcommand)]
    Manager(Edit<Person>),
    /// Say which sites may vouch for members
    #[command(subcommand)]
    Site(Sites),
    /// Set how long a site's allowances last without word from it
    Lease { vo: String, duration: Span },
    /// Show what a VO's jobs have used, over all its sites
    Usage(usage::Usage),
    /// Print a VO as a TOML file
    Export { vo: String },
    /// List what `apply` would change
    Diff {
        /// As `export` prints it, or - for standard input
        file: PathBuf,
    },
    /// Make a VO match a file, in one version of its charter; groups and people that the file lacks are removed
    Apply {
        /// As `export` prints it, or - for standard input
        file: PathBuf,
    },
    /// Ask a site for resources; the admins of both sites get the request as a ready offer
    Request {
        vo: String,
        /// From `intertie peers`
        site: String,
        /// The most that the VO would use there at once, such as cpus=64,gpus=2
        amounts: Lent,
        /// How long the agreement would last [default: without end]
        #[arg(long = "for", value_name = "DURATION")]
        lasts: Option<Span>,
        /// A message for the admins
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
    /// Make another vouching site the VO's keeper, and give it the VO's key
    Handover(Site),
    /// Say which site may take the VO over if its keeper is gone
    #[command(subcommand)]
    Heir(Heir),
    /// At the heir, take over a VO whose keeper is gone
    Recover { vo: String },
    /// As this site's admin, stop vouching for a VO; its running jobs finish
    Leave { vo: String },
    /// Take back `leave`, so that a manager can add this site again
    Rejoin { vo: String },
}

#[derive(clap::Subcommand)]
pub(super) enum Members {
    #[command(flatten)]
    One(Edit<Person>),
    /// Add the people in a CSV file, all in one version of the charter
    Import {
        /// The group of those for whom the file names none, such as /atlas
        group: String,
        /// With the column user, and if you like site, group and role; - is standard input
        file: PathBuf,
    },
}

#[derive(clap::Subcommand)]
pub(super) enum Sites {
    /// Add one
    Add(Site),
    /// Remove one; nothing that runs is ended
    Remove {
        #[command(flatten)]
        which: Site,
        /// Give your word that the site will never start a job again and that its jobs are over, which frees its allowances now
        #[arg(long)]
        gone: bool,
    },
}

#[derive(clap::Subcommand)]
pub(super) enum Heir {
    /// Name the heir, and give it the VO's key
    Set {
        #[command(flatten)]
        which: Site,
        /// How long the heir must have been out of touch with the keeper, which from then on cannot change the VO [default: 7d, or half of a shorter lease]
        #[arg(long, value_name = "DURATION")]
        after: Option<Span>,
    },
    /// Go without an heir
    Remove { vo: String },
}

#[derive(clap::Subcommand)]
pub(super) enum Edit<T: clap::Args> {
    /// Add one
    Add(T),
    /// Remove one; nothing that runs is ended
    Remove(T),
}

#[derive(clap::Args)]
pub(super) struct Group {
    /// Such as /atlas/production
    group: String,
}

#[derive(clap::Args)]
pub(super) struct Person {
    /// Such as /atlas/production
    group: String,
    /// A Unix user of this site, or USER@SITE; a member may be '*' for all of a site's
    user: String,
}

#[derive(clap::Args)]
pub(super) struct Site {
    vo: String,
    /// A partner of the VO's keeper
    site: String,
}

pub(super) fn amend(client: &Client, group: &str, change: ChangeView) -> Result<VoView> {
    client.post(&["amendments"], &Amendment { group: group.into(), change })
}

fn whole(vo: String) -> Result<String> {
    let name = vo.trim().trim_matches('/');
    ensure!(
        !name.contains(['/', '?']) && name.contains(|c: char| c.is_alphanumeric()),
        "{vo:?} is no VO; name one from `intertie vo list`"
    );
    Ok(name.into())
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        let (group, change) = match self {
            Self::Create { name } => {
                return screen.show(&client.post(&["vos"], &NewVo { name: name.to_string() })?, details);
            }
            Self::List => return screen.show(&client.get(&["vos"], &[])?, |vos: &Vec<_>| listing(vos)),
            Self::Show { vo } => return screen.show(&client.get(&["vos", &whole(vo)?], &[])?, details),
            Self::Dissolve { vo } => (whole(vo)?, ChangeView::Dissolve),
            Self::Lease { vo, duration } => (whole(vo)?, ChangeView::SetLeaseS(duration.0 / 1000)),
            Self::Group(Edit::Add(Group { group })) => (group, ChangeView::AddGroup),
            Self::Group(Edit::Remove(Group { group })) => (group, ChangeView::RemoveGroup),
            Self::Member(Members::One(Edit::Add(Person { group, user }))) => {
                (group, ChangeView::AddMember(user))
            }
            Self::Member(Members::One(Edit::Remove(Person { group, user }))) => {
                (group, ChangeView::RemoveMember(user))
            }
            Self::Manager(Edit::Add(Person { group, user })) => (group, ChangeView::AddManager(user)),
            Self::Manager(Edit::Remove(Person { group, user })) => (group, ChangeView::RemoveManager(user)),
            Self::Site(Sites::Add(Site { vo, site })) => (whole(vo)?, ChangeView::AddSite(site)),
            Self::Site(Sites::Remove { which: Site { vo, site }, gone }) => {
                (whole(vo)?, if gone { ChangeView::ForgetSite(site) } else { ChangeView::RemoveSite(site) })
            }
            Self::Handover(Site { vo, site }) => (whole(vo)?, ChangeView::HandOver(site)),
            Self::Heir(Heir::Set { which: Site { vo, site }, after }) => {
                (whole(vo)?, ChangeView::NameHeir { site, after_s: after.map(|after| after.0 / 1000) })
            }
            Self::Heir(Heir::Remove { vo }) => (whole(vo)?, ChangeView::DismissHeir),
            Self::Recover { vo } => (whole(vo)?, ChangeView::Recover),
            Self::Leave { vo } => {
                return screen.show(&client.post(&["vos", &whole(vo)?, "leave"], &())?, details);
            }
            Self::Rejoin { vo } => {
                return screen.show(&client.post(&["vos", &whole(vo)?, "rejoin"], &())?, details);
            }
            Self::Usage(usage) => return usage.run(client, screen),
            Self::Export { vo } => return file::export(client, screen, &whole(vo)?),
            Self::Diff { file } => return file::apply(client, screen, &file, true),
            Self::Apply { file } => return file::apply(client, screen, &file, false),
            Self::Member(Members::Import { group, file }) => {
                return roster::import(client, screen, &group, &file);
            }
            Self::Request { vo, site, amounts, lasts, note } => {
                let (take, lasts_s) =
                    (TermsChange::at_once(amounts), lasts.map(|lasts| Some(lasts.0 / 1000)));
                let asked = NewTerms { site: Some(site), note, take, lasts_s, ..NewTerms::default() };
                return screen.show(
                    &client.post(&["vos", &whole(vo)?, "requests"], &asked)?,
                    super::agreement::details,
                );
            }
        };
        screen.show(&amend(client, &group, change)?, details)
    }
}

fn listing(vos: &[VoView]) -> String {
    let row = |vo: &VoView| {
        vec![
            vo.label.clone(),
            short(&vo.id),
            vo.state.to_string(),
            vo.keeper.clone(),
            vo.groups.len().to_string(),
            vo.sites.join(", "),
        ]
    };
    table(&["name", "id", "state", "keeper", "groups", "vouching sites"], vos.iter().map(row))
}

fn details(vo: &VoView) -> String {
    let heir = |heir: &HeirView| {
        let due =
            heir.may_recover.iter().map(|at| format!("; `intertie vo recover` works from {}", when(at)));
        format!(
            "{}, after {} out of touch{}",
            heir.site,
            Span::seconds(heir.after_s),
            due.collect::<String>()
        )
    };
    let no_heir = (vo.sites.len() > 1)
        .then(|| "none, so the VO cannot outlive its keeper; see `intertie vo heir`".into());
    let known = [
        ("vo", Some(format!("{}, {}, version {}", vo.label, vo.state, vo.version))),
        ("id", Some(vo.id.clone())),
        ("keeper", Some(vo.keeper.clone())),
        ("heir", vo.heir.as_ref().map(heir).or(no_heir)),
        ("vouching sites", Some(vo.sites.join(", "))),
        (
            "this site",
            vo.has_left.then(|| "has left, and starts no job of the VO; see `intertie vo rejoin`".into()),
        ),
        (
            "people",
            (!vo.shows_people)
                .then(|| "shown only to the VO's own, and to the admins of its vouching sites".into()),
        ),
        ("lease", (vo.sites.len() > 1).then(|| Span::seconds(vo.lease_s).to_string())),
    ];
    let head =
        fields(known.into_iter().chain(vo.warnings.iter().map(|warning| ("warning", Some(warning.clone())))));
    let rows = vo
        .groups
        .iter()
        .map(|group| vec![group.group.clone(), group.managers.join(", "), group.members.join(", ")]);
    format!("{head}\n\n{}", table(&["group", "managers", "members"], rows))
}
