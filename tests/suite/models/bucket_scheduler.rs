//! When sums start, against a device that fills its buckets slowly. Only NCCL's link sees that for real.

#[path = "../../../src/train/all_reduce/scheduler.rs"]
mod product;

use self::product::{Link, Scheduler};

const BUCKETS: usize = 4;

/// Fills one more bucket each time that it is looked at.
#[derive(Default)]
struct Slow {
    tickets: [f32; BUCKETS],
    round: f32,
    full: usize,
    events: Vec<String>,
}

impl Slow {
    fn begin(&mut self, scheduler: &mut Scheduler) {
        (self.round, self.full, self.events) = (scheduler.next_round().unwrap(), 0, Vec::new());
    }
}

impl Link for Slow {
    fn tickets(&mut self) -> Result<Vec<f32>, String> {
        let seen = self.tickets.to_vec();
        if self.full < BUCKETS {
            self.tickets[self.full] = self.round;
            self.events.push(format!("fill {}", self.full));
            self.full += 1;
        }
        Ok(seen)
    }

    fn start_sum(&mut self, bucket: usize) -> Result<(), String> {
        self.events.push(format!("sum {bucket}"));
        Ok(())
    }

    fn wait(&mut self) -> Result<(), String> {
        self.events.push("wait".into());
        Ok(())
    }
}

#[test]
fn each_sum_starts_once_its_bucket_is_full_and_never_on_an_old_ticket() {
    let (mut scheduler, mut device) = (Scheduler::new(BUCKETS), Slow::default());
    for _ in 0..3 {
        device.begin(&mut scheduler);
        assert_eq!(scheduler.finish(&mut device), Ok(3));
        assert_eq!(
            device.events.join(", "),
            "fill 0, fill 1, sum 0, fill 2, sum 1, fill 3, sum 2, sum 3, wait"
        );
    }
}

#[test]
fn a_step_that_fails_midway_keeps_the_last_bucket_and_ends_the_training() {
    let (mut scheduler, mut device) = (Scheduler::new(BUCKETS), Slow::default());
    // A batch that is refused before its backward has started nothing.
    device.begin(&mut scheduler);
    device.begin(&mut scheduler);
    (0..10).for_each(|_| scheduler.advance(&mut device).unwrap());
    assert_eq!(device.events.join(", "), "fill 0, fill 1, sum 0, fill 2, sum 1, fill 3, sum 2");
    assert!(scheduler.next_round().unwrap_err().contains("out of step"));
}

#[test]
fn a_slot_is_free_once_its_own_buckets_are_summed_and_none_is_summed_twice() {
    let (mut scheduler, mut device) = (Scheduler::new(BUCKETS), Slow::default());
    device.begin(&mut scheduler);
    scheduler.finish_up_to(1, &mut device).unwrap();
    assert_eq!(device.events.join(", "), "fill 0, fill 1, sum 0, wait");
    (0..2).for_each(|_| scheduler.advance(&mut device).unwrap());
    scheduler.finish_up_to(2, &mut device).unwrap();
    scheduler.finish(&mut device).unwrap();
    assert_eq!(device.events[4..].join(", "), "fill 2, sum 1, fill 3, sum 2, wait, sum 3, wait");
}
