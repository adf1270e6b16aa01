//! The `intertie` command.

mod agreement;
mod asked;
mod audit;
mod availability;
mod bearer;
mod cache;
mod client;
mod cluster;
mod contract;
mod dashboard;
mod doctor;
mod drain;
mod explain;
mod fetch;
mod follow;
mod guests;
mod hosts;
mod init;
mod inputs;
mod invitation;
mod job;
mod jobs;
mod key;
mod ledger;
mod logs;
mod looks;
mod maintenance;
pub mod manual;
mod modules;
mod moment;
mod network;
mod policy;
mod pools;
mod progress;
mod quota;
mod remote;
mod report;
mod reservation;
mod reserve;
mod retry;
mod sbatch_flags;
mod staging;
mod status;
mod stdin;
mod submit;
mod terminal;
mod terms;
mod token;
mod usage;
mod verify;
mod vo;
mod words;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use intertie_runner::deputy::service;

use self::client::Client;
pub use self::staging::stage;
use self::words::Words;
use crate::folder::Folder;
use crate::screen;
use crate::screen::Screen;

/// Share compute with other sites under signed agreements
#[derive(Parser)]
#[command(name = "intertie", version)]
struct Arguments {
    /// The site's folder [default: ~/.intertie, or else the package's /var/lib/intertie]
    #[arg(long, global = true, env = "INTERTIE_DIR", value_name = "PATH")]
    dir: Option<PathBuf>,
    /// Print one JSON value, and nothing else, on standard output
    #[arg(long, global = true)]
    json: bool,
    /// Act as your Unix user, even if you have a bearer token
    #[arg(long, global = true)]
    no_token: bool,
    #[command(flatten)]
    remote: remote::Remote,
    #[command(subcommand)]
    command: Command,
}

// Building every command's flags would take longer than most calls do.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Make a site: keys, config, a pool, and a VO for its users
    Init(init::Init),
    /// Run the site's daemon in the foreground
    Serve,
    /// As root, act as the site's users for a daemon that is not root
    Deputy,
    /// Show the site, its pools, and which limits are enforced
    Status,
    /// Check the config, keys, ports, reachability, clock, sandbox, batch system and store, and say what to do
    Doctor,
    /// Print a link that signs you in to the web dashboard
    Dashboard {
        /// On loopback, even if the API listens on TCP
        #[arg(long)]
        local: bool,
    },
    /// Make, list and revoke tokens for the API over TCP
    #[command(subcommand)]
    Token(token::Command),
    /// Show who has changed which policy, agreement, VO or token
    Audit,
    /// Print a single-use invitation for another site
    Invite(Box<invitation::Invite>),
    /// List and revoke this site's invitations
    #[command(subcommand)]
    Invitation(invitation::Command),
    /// Take up another site's invitation
    Join(invitation::Join),
    /// List the federation's other members
    Peers,
    /// Negotiate, show and end agreements with other sites
    #[command(subcommand)]
    Agreement(Box<agreement::Command>),
    /// List other sites' jobs and reservations that run or are booked here
    Guests,
    /// End guests
    #[command(subcommand)]
    Guest(guests::Command),
    /// Start nothing new here, now or for a planned time; what has a contract finishes
    Drain(drain::Drain),
    /// Undo `drain`
    Resume(drain::Resume),
    /// Make and manage virtual organisations
    #[command(subcommand)]
    Vo(vo::Command),
    /// Set and show a VO's quotas
    #[command(subcommand)]
    Quota(quota::Command),
    /// Check or reload site.toml
    #[command(subcommand)]
    Policy(policy::Command),
    /// Say, site by site, why a job waits or where a request would fit
    Explain(explain::Explain),
    /// Run a command or a job file wherever it fits, show its output, and exit with its status
    Run(submit::Submit),
    /// Submit a command, an sbatch script or a JSDL document, and print each job's id
    Submit(submit::Submit),
    /// List this site's jobs, with the last 2,000 or so that have finished
    Jobs(jobs::Listing),
    /// Look at, wait for, hold or cancel jobs
    #[command(subcommand)]
    Job(job::Command),
    /// Show the folders that the site keeps for jobs, such as inputs, environments and images: your own, or to an admin all
    Cache {
        #[command(subcommand)]
        command: Option<cache::Command>,
    },
    /// List the modules that a portable script can load, here and at partners
    Modules {
        /// Only those whose names contain this
        part: Option<String>,
    },
    /// Show when and where a reservation would fit, and its price; it holds nothing
    Availability(reserve::Wanted),
    /// Book nodes for a time, here or at partners
    Reserve(reserve::Reserve),
    /// Look at, amend, sublet or cancel a reservation
    #[command(subcommand)]
    Reservation(reservation::Command),
    /// Look after the reservations that have this site's nodes
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Show the forecasts for the links between sites
    Network {
        /// First probe each of this site's links
        #[arg(long)]
        probe: bool,
    },
    /// Sum up what has run, by partner, VO and period; or export it as CSV, JSON or APEL records
    Usage(usage::Usage),
    /// Write a month's utilisation, lending, waiting saved and balances as one HTML page with plots
    Report(report::Report),
    /// Show balances, sign statements, and compare or export the ledger
    #[command(subcommand)]
    Ledger(ledger::Command),
    /// Look at the contracts in the ledger
    #[command(subcommand)]
    Contract(contract::Command),
    /// Write the store to a file, while the daemon runs or not
    Backup {
        /// A new file, or an earlier backup
        file: PathBuf,
    },
    /// Bring a site back whose store is damaged, old or lost; it then catches up from its partners
    Restore(maintenance::Restore),
    /// Check the store, or archive what is old in it
    #[command(subcommand)]
    Store(maintenance::StoreCommand),
    /// List, replace or revoke the site's working keys
    #[command(subcommand)]
    Key(key::Command),
    /// Have the daemon start anew, with site.toml and the keys as they are now; jobs run on
    Restart {
        /// Follow a jump of the system's clock; deadlines that have passed by it expire
        #[arg(long)]
        take_clock: bool,
    },
    /// Show the hosts that Ganglia reports, or this machine; needs no daemon and no site
    Hosts {
        /// HOST:PORT of gmond or gmetad, a dump of either, or - for standard input
        source: Option<String>,
    },
    /// Check an exported contract or ledger; needs no daemon and no site
    Verify {
        /// The export, or - for standard input
        file: PathBuf,
    },
    /// Print a script that completes commands in your shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    ManualPages { folder: PathBuf },
}

pub(crate) fn definition() -> clap::Command {
    Arguments::command()
}

fn words(typed: Vec<std::ffi::OsString>) -> Words {
    Words::separate(typed, &definition(), || submit::Submit::augment_args(clap::Command::new("submit")))
}

/// Of --dir and --url, a flag wins over the other's variable.
fn parse(words: &Words) -> Result<Arguments, clap::Error> {
    let matches = definition().try_get_matches_from(&words.all)?;
    let is_typed = |name| matches.value_source(name) == Some(ValueSource::CommandLine);
    let mut arguments = Arguments::from_arg_matches(&matches)?;
    arguments.remote.url.take_if(|_| is_typed("dir") && !is_typed("url"));
    let mistake = match arguments.remote.url {
        Some(_) if is_typed("dir") || arguments.no_token => {
            "a site's URL goes with neither --dir nor --no-token"
        }
        None if is_typed("token_file") || is_typed("ca_file") => "--token-file and --ca-file need --url",
        _ => return Ok(arguments),
    };
    Err(definition().error(ErrorKind::ArgumentConflict, mistake))
}

pub fn main() -> ExitCode {
    let words = words(std::env::args_os().collect());
    let arguments = parse(&words).unwrap_or_else(|error| error.exit());
    let screen = Screen { json: arguments.json };
    run(arguments, &words, screen).unwrap_or_else(|error| screen::fail(&error, screen))
}

fn run(
    Arguments { dir, command, no_token, remote, .. }: Arguments,
    words: &Words,
    screen: Screen,
) -> Result<ExitCode> {
    let is_own = matches!(command, Command::Init(_) | Command::Serve);
    let place = || dir.as_deref().map_or_else(|| Folder::usual(is_own), Folder::new);
    let folder = || {
        let remedy = "run it on the site's machine, with --dir or without INTERTIE_URL";
        ensure!(remote.url.is_none(), "this command works on the site's own files; {remedy}");
        place()
    };
    // On the socket, an admin's commands never go by a token.
    let by_token = match &command {
        Command::Vo(command) => !matches!(
            command,
            vo::Command::Create { .. } | vo::Command::Leave { .. } | vo::Command::Rejoin { .. }
        ),
        Command::Quota(_)
        | Command::Explain(_)
        | Command::Run(_)
        | Command::Submit(_)
        | Command::Availability(_)
        | Command::Reserve(_)
        | Command::Reservation(_)
        | Command::Jobs(_)
        | Command::Job(_)
        | Command::Contract(_) => true,
        _ => false,
    };
    let client = || match remote.url.clone() {
        Some(url) => Client::remote(url, &remote, place()?),
        None => Client::new(place()?, if by_token && !no_token { bearer::discover()? } else { None }),
    };
    match command {
        Command::Init(init) => init.run(&folder()?, screen)?,
        Command::Serve => crate::serve::serve(&folder()?)?,
        Command::Deputy => deputy(&folder()?)?,
        Command::Status => status::status(&client()?, screen)?,
        Command::Doctor => return doctor::run(folder()?, screen),
        Command::Dashboard { local } => dashboard::link(&client()?, local, screen)?,
        Command::Token(command) => command.run(&client()?, screen)?,
        Command::Audit => audit::list(&client()?, screen)?,
        Command::Completions { shell } => manual::complete(shell, definition())?,
        Command::ManualPages { folder } => manual::write_pages(definition(), &folder)?,
        Command::Peers => status::peers(&client()?, screen)?,
        Command::Invite(invite) => invite.run(&client()?, screen)?,
        Command::Invitation(command) => command.run(&client()?, screen)?,
        Command::Guests => guests::list(&client()?, screen)?,
        Command::Modules { part } => modules::run(part, &client()?, screen)?,
        Command::Cache { command } => cache::run(command, &client()?, screen)?,
        Command::Guest(command) => command.run(&client()?, screen)?,
        Command::Join(join) => join.run(client, screen)?,
        Command::Agreement(command) => command.run(&client()?, screen)?,
        Command::Submit(submit) | Command::Run(submit) if submit.parse_only => {
            submit.read(words)?.show(screen)?
        }
        Command::Submit(submit) => return submit.read(words)?.submit(&client()?, screen),
        Command::Backup { file } => maintenance::back_up(&client()?, &file, screen)?,
        Command::Restore(restore) => restore.run(&folder()?, screen)?,
        Command::Store(command) => command.run(&client()?, screen)?,
        Command::Key(command) => command.run(&Client::new(folder()?, None)?, screen)?,
        Command::Restart { take_clock } => screen
            .show(&maintenance::restart(&client()?, take_clock)?, |_| {
                "The daemon has started anew.".into()
            })?,
        Command::Hosts { source } => hosts::show(source.as_deref(), screen)?,
        Command::Vo(command) => command.run(&client()?, screen)?,
        Command::Quota(command) => command.run(&client()?, screen)?,
        Command::Policy(policy::Command::Check { file }) => policy::check(file, &folder()?, screen)?,
        Command::Policy(policy::Command::Reload) => policy::reload(&client()?, screen)?,
        Command::Explain(explain) => explain.run(&client()?, screen)?,
        Command::Availability(wanted) => availability::show(wanted, &client()?, screen)?,
        Command::Reserve(reserve) => reserve.run(&client()?, screen)?,
        Command::Reservation(command) => command.run(&client()?, screen)?,
        Command::Cluster(command) => command.run(&client()?, screen)?,
        Command::Network { probe } => network::show(probe, &client()?, screen)?,
        Command::Jobs(listing) => listing.run(&client()?, screen)?,
        Command::Contract(command) => command.run(&client()?, screen)?,
        Command::Run(submit) => return submit.read(words)?.run(&client()?, screen),
        Command::Job(command) => return command.run(&client()?, screen),
        Command::Drain(drain) => drain.run(&client()?, screen)?,
        Command::Resume(resume) => resume.run(&client()?, screen)?,
        Command::Usage(usage) => usage.run(&client()?, screen)?,
        Command::Report(report) => report.run(&client()?, screen)?,
        Command::Ledger(command) => return command.run(&client()?, screen),
        Command::Verify { file } => return verify::verify(&file, screen),
    }
    Ok(ExitCode::SUCCESS)
}

fn deputy(folder: &Folder) -> Result<()> {
    service::require_root()?;
    folder.require_site()?;
    service::serve(folder.path())
}
