//! Bugs that tests switch on, in order to show that the simulator's checkers can fail.
//!
//! Without the feature `planted-bugs` none can be switched on, and the compiler leaves their code out.

/// Each makes one site, or the simulated driver, break a promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// An allowance grows before the other sites have released it.
    AllowanceUnreleased,
    /// A restored site runs the jobs that waited in its backup.
    BackupTrusted,
    /// Borrowing is entered twice.
    BorrowedTwice,
    /// A drained pool grants.
    DrainIgnored,
    /// The guests of an opportunistic pool keep their nodes while a home job waits.
    EvictionForgotten,
    /// The provider grants past the agreement's end.
    ExpiryIgnored,
    /// A job goes to a host that lacks a feature which it needs.
    FeaturesUnchecked,
    /// A host does not fetch the trees of a job that has no other inputs.
    TreesNotStaged,
    /// A host gives a job the outbound network although its rule does not.
    OutboundUnchecked,
    /// Lost gossip is not made up for.
    GossipNotRepaired,
    /// A job that is held is queued all the same.
    HoldIgnored,
    /// A job that names its home may go elsewhere.
    HomeLeft,
    /// The calendar lets guests together take what a pool keeps.
    KeepIgnored,
    /// A keeper goes on signing although its heir may have taken over.
    KeeperUnfenced,
    /// A parent that is lost counts as failed, although it may yet turn out done.
    LostTakenForFailed,
    /// Work is granted that runs into planned maintenance.
    MaintenanceIgnored,
    /// Home takes back one member more than the host has handed back.
    MemberTakenBack,
    /// The members that a host hands back count as done.
    MembersForgotten,
    /// A contract without a permit never lapses.
    NoDeadline,
    /// A cluster that never opened is not torn down.
    NoTeardown,
    /// A site grants while its batch system does not answer.
    OutageIgnored,
    /// Lost papers are not sent again.
    PapersNotRepeated,
    /// Permits are signed although a part has been refused.
    PartRefused,
    /// The provider does not keep a permit that comes with the countersignature.
    PermitLeftOut,
    /// A job leaves a partner alone for hours after one refusal.
    RefusalFinal,
    /// Messages leave before their sync.
    ReplyBeforeFlush,
    /// A sublease that is revoked can still be taken up.
    RevocationIgnored,
    /// Earlier bookings of the disk are forgotten.
    RoomForgotten,
    /// A cancelled script is not taken out of the batch system's queue.
    ScriptLeft,
    /// A job that is lost is placed again without `--rerun`.
    SecondPermit,
    /// An amendment ignores what is in the reservation.
    ShrinkIgnoresContents,
    /// A job that reaches its time limit fails without a word.
    SilentFailure,
    /// Contracts are made with a site whose clock is too far off.
    SkewIgnored,
    /// The provider leaves the agreement out of a guest's limits.
    SkippedLimit,
    /// A site asks only for the cards of members of which it has none.
    StaleCardKept,
    /// A job is passed on without `--transit`.
    TransitUnasked,
}

#[cfg(feature = "planted-bugs")]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
}

#[cfg(feature = "planted-bugs")]
impl Bug {
    /// Switches the bug on for all that this thread does from now on.
    pub fn plant(self) {
        PLANTED.set(Some(self));
    }
}

#[cfg(feature = "planted-bugs")]
pub fn is_planted(bug: Bug) -> bool {
    PLANTED.get() == Some(bug)
}

#[cfg(not(feature = "planted-bugs"))]
pub const fn is_planted(_: Bug) -> bool {
    false
}
