//! `intertie vo`.

use anyhow::{Result, ensure};
use intertie_api_types::vos::{Amendment, ChangeView, NewVo, VoView};
use intertie_protocol::{Name, Span};

use super::client::Client;
use crate::screen::{Screen, fields, short, table};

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
    Member(Edit<Person>),
    /// Say who manages a group and all beneath it
    #[command(subcommand)]
    Manager(Edit<Person>),
    /// Say which sites may vouch for members
    #[command(subcommand)]
    Site(Edit<Site>),
    /// Set how long a site's allowances last without word from it
    Lease { vo: String, duration: Span },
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
            Self::Member(Edit::Add(Person { group, user })) => (group, ChangeView::AddMember(user)),
            Self::Member(Edit::Remove(Person { group, user })) => (group, ChangeView::RemoveMember(user)),
            Self::Manager(Edit::Add(Person { group, user })) => (group, ChangeView::AddManager(user)),
            Self::Manager(Edit::Remove(Person { group, user })) => (group, ChangeView::RemoveManager(user)),
            Self::Site(Edit::Add(Site { vo, site })) => (whole(vo)?, ChangeView::AddSite(site)),
            Self::Site(Edit::Remove(Site { vo, site })) => (whole(vo)?, ChangeView::RemoveSite(site)),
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
    let head = fields([
        ("vo", Some(format!("{}, {}, version {}", vo.label, vo.state, vo.version))),
        ("id", Some(vo.id.clone())),
        ("keeper", Some(vo.keeper.clone())),
        ("vouching sites", Some(vo.sites.join(", "))),
        (
            "people",
            (!vo.shows_people)
                .then(|| "shown only to the VO's own, and to the admins of its vouching sites".into()),
        ),
        ("lease", (vo.sites.len() > 1).then(|| Span::seconds(vo.lease_s).to_string())),
    ]);
    let rows = vo
        .groups
        .iter()
        .map(|group| vec![group.group.clone(), group.managers.join(", "), group.members.join(", ")]);
    format!("{head}\n\n{}", table(&["group", "managers", "members"], rows))
}
