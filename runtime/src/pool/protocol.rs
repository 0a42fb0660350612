//! How threads share a job, with no word that all of them touch.
//!
//! A job has a *seat* for each thread, with a contiguous share of the range, so a task tends to stay
//! on the core that has its data from the kernel before. The caller has seat 0. Seats form a binomial
//! tree: whoever takes one offers its children to their workers, each through that worker's own
//! mailbox, and in the end waits for them. So starting, waking and joining take a logarithmic time.
//!
//! Nobody waits for a worker to arrive. An offer that is still open when the work runs out is taken
//! back, and whoever made it answers for that seat and those below it. A thread that has run out
//! takes half of the share of a seat whose number differs from its own in one bit. That becomes its
//! share, which others may halve again.
//!
//! Callers that overlap get equal numbers of seats, and start at workers that are far apart. A seat
//! whose worker is busy is offered again between tasks.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::system::{self, AtomicBool, AtomicPtr, AtomicU64, Bed};

/// A share is taken by halves, down to this fraction of it.
const FINEST_FRACTION: u64 = 16;

// What a mailbox holds when it holds no offer.
const UNBORN: *mut Seat = ptr::null_mut();
const IDLE: *mut Seat = ptr::without_provenance_mut(1);
const ASLEEP: *mut Seat = ptr::without_provenance_mut(2);
const BUSY: *mut Seat = ptr::without_provenance_mut(3);

/// Does `begin..end` for the thread in a seat: `(seat, begin, end)`.
pub type Work<'a> = dyn Fn(usize, u64, u64) + Sync + 'a;

pub struct Pool {
    workers: Box<[Worker]>,
    /// A bit for each caller that has a job, which is its *place*. No worker reads it.
    callers: AtomicU64,
}

/// Two cache lines, since processors fetch them in pairs.
#[repr(align(128))]
#[derive(Default)]
struct Worker {
    mailbox: AtomicPtr<Seat>,
    bed: Bed,
}

#[repr(align(128))]
struct Seat {
    /// What is left of its share: the start in the low half, and the end in the high.
    share: AtomicU64,
    /// Whether its worker sees to the seats below it. One that comes late does not.
    leads: AtomicBool,
    /// Its worker's last touch of the job.
    left: AtomicBool,
    number: usize,
    job: *const (),
}

struct Job<'a> {
    pool: &'static Pool,
    work: &'a Work<'a>,
    count: u64,
    /// Shares count in units of this many tasks, so that a range fits one atomic.
    unit: u64,
    finest: u64,
    seats: Cell<&'a [Seat]>,
    /// Seat 1 is for this worker, and the next seats are for the next, around this many.
    first_worker: usize,
    workers: usize,
}

impl Pool {
    /// A pool that starts up to so many workers, each when it is first needed.
    pub fn new(workers: usize) -> Self {
        Self { workers: (0..workers).map(|_| Worker::default()).collect(), callers: 0.into() }
    }

    /// Does `work` over ranges that cover `0..count`, in at most `threads` seats. The first `workers`
    /// of the pool, at least one, serve all callers. `place` is the one that this caller had last.
    pub fn run(
        &'static self,
        place: &Cell<u32>,
        threads: usize,
        workers: usize,
        count: u64,
        work: &Work,
    ) {
        let (mut own, mut others) = (place.get(), 0);
        let joined = self.callers.fetch_update(Relaxed, Relaxed, |callers| {
            (own, others) = (place.get(), callers.count_ones() as usize);
            if callers >> own & 1 == 1 {
                own = callers.trailing_ones();
            }
            Some(callers | 1_u64.checked_shl(own)?)
        });
        if joined.is_err() {
            return work(0, 0, count);
        }
        place.set(own);
        let parts = (threads.min(1 + workers.div_ceil(1 + others)) as u64).min(count);
        let unit = (count >> 30) + 1;
        let units = count.div_ceil(unit);
        let job = Job {
            pool: self,
            work,
            count,
            unit,
            finest: (units / parts / FINEST_FRACTION).max(1),
            seats: Cell::new(&[]),
            // Places 0, 1, 2, 3 and so on start at 0, 1/2, 1/4 and 3/4 of the way.
            first_worker: ((u64::from(own.reverse_bits()) * workers as u64) >> 32) as usize,
            workers,
        };
        let bound = |number: u64| (units * number).div_ceil(parts);
        let mut seats = SmallVec::<[Seat; 64]>::new();
        seats.extend((0..parts).map(|number| Seat {
            share: (bound(number) | bound(number + 1) << 32).into(),
            leads: true.into(),
            left: false.into(),
            number: number as usize,
            job: ptr::from_ref(&job).cast(),
        }));
        job.seats.set(&seats);
        job.sit(&seats[0]);
        self.callers.fetch_and(!(1 << own), Relaxed);
    }
}

impl Worker {
    fn serve(&self) {
        self.bed.claim();
        loop {
            system::spin_briefly(|| self.mailbox.load(Relaxed) != IDLE);
            let found = self.mailbox.load(Relaxed);
            let exchange = |next| self.mailbox.compare_exchange(found, next, AcqRel, Relaxed);
            if found == IDLE {
                let _ = exchange(ASLEEP);
            } else if found == ASLEEP {
                if !self.bed.sleep() {
                    return;
                }
            } else if let Ok(seat) = exchange(BUSY) {
                // SAFETY: whoever made the offer can no longer take it back, and so waits for `left`.
                // The caller waits for that thread in turn, and until then changes nothing of the job.
                unsafe { (*(*seat).job.cast::<Job>()).sit(&*seat) };
                self.mailbox.store(IDLE, Release);
                // SAFETY: as above.
                unsafe { (*seat).left.store(true, Release) };
            }
        }
    }
}

/// The seats that one thread answers for.
#[derive(Default)]
struct Charges<'a> {
    offered: SmallVec<[&'a Seat; 8]>,
    vacant: SmallVec<[&'a Seat; 8]>,
}

impl<'a> Job<'a> {
    /// Works until no share that `seat` answers for has anything left, and their workers have left.
    fn sit(&self, seat: &Seat) {
        let mut charges = Charges::default();
        if seat.leads.load(Relaxed) {
            self.recruit(seat, &mut charges);
        }
        loop {
            while let Some(range) = seat.take(true, self.finest) {
                let [begin, end] = range.map(|units| (units * self.unit).min(self.count));
                (self.work)(seat.number, begin, end);
                let Charges { offered, vacant } = &mut charges;
                vacant.retain(|&mut other| {
                    let is_taken = other.has_work() && self.offer(other, false);
                    offered.extend(is_taken.then_some(other));
                    !is_taken
                });
            }
            match self.steal(seat, &mut charges) {
                Some([begin, end]) => seat.share.store(begin | end << 32, Relaxed),
                None if self.take_back(&mut charges) => {}
                None => break,
            }
        }
        charges.offered.iter().for_each(|other| system::wait_until(|| other.left.load(Acquire)));
    }

    /// Offers each child of `parent`, the one with most below it first, or else answers for it.
    fn recruit(&self, parent: &Seat, charges: &mut Charges<'a>) {
        let seats = self.seats.get();
        let levels = (parent.number | seats.len().next_power_of_two()).trailing_zeros();
        for child in (0..levels).rev().filter_map(|level| seats.get(parent.number + (1 << level))) {
            if child.has_work() && self.offer(child, true) {
                charges.offered.push(child);
            } else {
                charges.vacant.push(child);
                self.recruit(child, charges);
            }
        }
    }

    fn worker_for(&self, seat: &Seat) -> (usize, &'static Worker) {
        let number = (self.first_worker + seat.number - 1) % self.workers;
        (number, &self.pool.workers[number])
    }

    /// Leaves `seat` in its worker's mailbox, unless that worker has other work.
    fn offer(&self, seat: &Seat, leads: bool) -> bool {
        let (number, worker) = self.worker_for(seat);
        seat.leads.store(leads, Relaxed);
        let if_free =
            |found| [IDLE, ASLEEP, UNBORN].contains(&found).then(|| ptr::from_ref(seat).cast_mut());
        let replaced = worker.mailbox.fetch_update(AcqRel, Relaxed, if_free);
        if replaced == Ok(ASLEEP) {
            worker.bed.wake();
        } else if replaced == Ok(UNBORN) {
            system::spawn(number, || worker.serve());
        }
        replaced.is_ok()
    }

    /// Takes back each offer that is still open, and says whether there was one.
    fn take_back(&self, charges: &mut Charges<'a>) -> bool {
        let offered = std::mem::take(&mut charges.offered);
        let mut any = false;
        for seat in offered {
            let (mailbox, offer) =
                (&self.worker_for(seat).1.mailbox, ptr::from_ref(seat).cast_mut());
            if mailbox.load(Relaxed) != offer
                || mailbox.compare_exchange(offer, IDLE, Relaxed, Relaxed).is_err()
            {
                charges.offered.push(seat);
                continue;
            }
            any = true;
            charges.vacant.push(seat);
            if seat.leads.load(Relaxed) {
                self.recruit(seat, charges);
            }
        }
        any
    }

    /// The far half of the share of a vacant seat, or else of a neighbour.
    fn steal(&self, thief: &Seat, charges: &mut Charges<'a>) -> Option<[u64; 2]> {
        while let Some(seat) = charges.vacant.last() {
            match seat.take(false, self.finest) {
                None => charges.vacant.pop(),
                range => return range,
            };
        }
        let seats = self.seats.get();
        let levels = 0..seats.len().next_power_of_two().trailing_zeros();
        let mut neighbours = levels.filter_map(|level| seats.get(thief.number ^ 1 << level));
        neighbours.find_map(|seat| seat.take(false, self.finest))
    }
}

impl Seat {
    fn has_work(&self) -> bool {
        let range = self.share.load(Relaxed);
        range >> 32 != range & 0xffff_ffff
    }

    /// Takes half of what is left of the share, from its front or its back.
    fn take(&self, front: bool, finest: u64) -> Option<[u64; 2]> {
        let mut taken = None;
        let update = self.share.fetch_update(Relaxed, Relaxed, |range| {
            let (begin, end) = (range & 0xffff_ffff, range >> 32);
            let size = ((end - begin) / 2).max(finest).min(end - begin);
            taken = Some(if front { [begin, begin + size] } else { [end - size, end] });
            (size > 0).then(|| if front { range + size } else { range - (size << 32) })
        });
        update.ok().and(taken)
    }
}
