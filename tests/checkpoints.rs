//! Actors' checkpoints, in a directory and in S3.

mod common;

use std::fs;
use std::path::{Path, PathBuf};

use common::*;
use dista::{Client, Codec, Error, ErrorKind, Result, Runtime};

/// Its saving stops at a gate, if it has one.
struct Journal {
    entries: Vec<u32>,
    gate: Option<Gate>,
}

impl Codec for Journal {
    fn encode(&self, out: &mut Vec<u8>) {
        self.gate.iter().for_each(Gate::pass);
        serde_json::to_writer(out, &(&self.entries, &self.gate)).unwrap();
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let (entries, gate) = serde_json::from_slice(bytes).map_err(Error::codec)?;
        Ok(Self { entries, gate })
    }
}

#[dista::actor]
impl Journal {
    fn new() -> Self {
        Self {
            entries: Vec::new(),
            gate: None,
        }
    }

    fn append(&mut self, entry: u32, runs: Tally) {
        runs.mark();
        self.entries.push(entry);
    }

    fn save_through(&mut self, gate: Gate) {
        self.gate = Some(gate);
    }

    fn entries(&self) -> Vec<u32> {
        self.entries.clone()
    }
}

/// A journal on a cluster that has workers to spare.
struct Bench {
    rt: Runtime,
    journal: JournalHandle,
    runs: Tally,
    workers: [Process; 3],
    cluster: Cluster,
}

impl Bench {
    fn new(settings: &[(&str, &str)], every: u64) -> Self {
        let cluster = Cluster::watched(settings);
        let (workers, rt, runs) = (
            cluster.workers(),
            cluster.driver(),
            cluster.scratch.tally("runs"),
        );
        let journal = JournalHandle::new(&rt.with_checkpoint_every(every));
        Self {
            rt,
            journal,
            runs,
            workers,
            cluster,
        }
    }

    fn append(&self, entries: std::ops::Range<u32>) {
        entries.for_each(|entry| drop(self.journal.append(&self.rt, entry, &self.runs)));
    }

    fn checkpoint(&self) -> Result<u64> {
        self.rt.get(&self.rt.checkpoint(self.journal))
    }

    fn entries(&self) -> Result<Vec<u32>> {
        self.rt.get(&self.journal.entries(&self.rt))
    }

    fn host(&self) -> &Process {
        let hosts = |worker: &&Process| {
            self.cluster
                .listing(worker.pid())
                .is_some_and(|worker| worker.actor != 0)
        };
        eventually("it has a host", || self.workers.iter().find(hosts))
    }

    fn kill_host(&self) {
        self.cluster.kill_worker(self.host().pid());
    }
}

fn uri(folder: &Path) -> (&'static str, &str) {
    ("DISTA_CHECKPOINT_URI", folder.to_str().unwrap())
}

#[track_caller]
fn only_file(folder: &Path) -> PathBuf {
    eventually("one file is left", || {
        <[_; 1]>::try_from(files_in(folder)).ok()
    })[0]
        .clone()
}

#[test]
fn only_the_last_checkpoint_is_kept_and_kill_deletes_that() {
    let folder = Scratch::new();
    let bench = Bench::new(&[uri(folder.path())], 10);
    assert!(bench.cluster.stats().checkpoints);
    bench.append(0..45);
    assert_eq!(bench.checkpoint(), Ok(45));
    assert_eq!(bench.cluster.head_metric("checkpoints_total"), 5);
    only_file(folder.path());
    bench.append(45..47);
    assert_eq!(bench.entries(), Ok((0..47).collect()));
    bench.kill_host();
    assert_eq!(
        (bench.entries(), bench.runs.count()),
        (Ok((0..47).collect()), 49)
    );
    assert_eq!(bench.checkpoint(), Ok(49));
    bench.rt.kill(bench.journal);
    until("none is left", || files_in(folder.path()).is_empty());
}

#[test]
fn checkpoints_go_with_their_driver() {
    let save = |client: &Client, folder: &Path| {
        let journals = [0, 1].map(|_| JournalHandle::new(client));
        let covered = journals.map(|journal| client.checkpoint(journal));
        assert_eq!(
            (client.get_all(&covered), files_in(folder).len()),
            (Ok(vec![0, 0]), 2)
        );
    };
    let folder = Scratch::new();
    let cluster = Cluster::with(&[uri(folder.path())]);
    let _workers = cluster.workers::<2>();
    save(&cluster.driver(), folder.path());
    until("none is left", || files_in(folder.path()).is_empty());

    let file_uri = format!("file://{}", folder.path().display());
    save(
        &Runtime::builder()
            .workers(1)
            .checkpoint_uri(file_uri)
            .start()
            .unwrap(),
        folder.path(),
    );
    assert_eq!(files_in(folder.path()), [] as [PathBuf; 0]);
}

#[test]
fn a_death_during_a_checkpoint_falls_back_on_the_one_before() {
    let folder = Scratch::new();
    let bench = Bench::new(&[uri(folder.path())], 0);
    bench.append(0..500);
    assert_eq!(bench.checkpoint(), Ok(500));
    let gate = bench.cluster.scratch.gate("gate");
    bench.append(500..1000);
    bench.journal.save_through(&bench.rt, &gate);
    let covered = bench.rt.checkpoint(bench.journal);
    gate.await_arrival(1);

    // As if it had written half of the next file.
    let last = only_file(folder.path());
    let (stem, serial) = last
        .file_stem()
        .unwrap()
        .to_str()
        .unwrap()
        .rsplit_once('-')
        .unwrap();
    let torn = format!(
        "{stem}-{}.checkpoint.tmp",
        serial.parse::<u64>().unwrap() + 1
    );
    fs::write(folder.path().join(torn), &fs::read(&last).unwrap()[..100]).unwrap();
    bench.kill_host();
    gate.open();
    assert_eq!(bench.rt.get(&covered), Ok(1001));
    assert_eq!(
        (bench.entries(), bench.runs.count()),
        (Ok((0..1000).collect()), 1500)
    );
    assert_ne!(only_file(folder.path()), last);
}

#[test]
fn the_late_checkpoint_of_a_frozen_host_is_never_used_or_kept() {
    let folder = Scratch::new();
    let bench = Bench::new(&[uri(folder.path()), SHORT_KEEPALIVE], 0);
    let gate = bench.cluster.scratch.gate("gate");
    bench.append(0..5);
    bench.journal.save_through(&bench.rt, &gate);
    let covered = bench.rt.checkpoint(bench.journal);
    gate.await_arrival(1);
    let frozen = bench.host();
    frozen.freeze();
    gate.open();
    assert_eq!(bench.rt.get(&covered), Ok(6));
    bench.append(5..9);
    assert_eq!(bench.checkpoint(), Ok(10));
    let last = only_file(folder.path());
    frozen.thaw();
    until("it rejoins", || {
        bench.cluster.listing(frozen.pid()).is_some()
    });
    assert_eq!(only_file(folder.path()), last);
    bench.kill_host();
    assert_eq!(bench.entries(), Ok((0..9).collect()));
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name() {
    let flip: fn(&mut Vec<u8>) = |bytes| *bytes.iter_mut().nth_back(40).unwrap() ^= 1;
    let damages = [
        (flip, "checksum does not match"),
        (|bytes| bytes.truncate(60), "truncated"),
        (|bytes| bytes[8] = 9, "format version 9"),
        (|bytes| bytes.fill(b'x'), "not a dista checkpoint"),
    ];
    for (damage, why) in damages {
        let folder = Scratch::new();
        let bench = Bench::new(&[uri(folder.path())], 0);
        bench.append(0..20);
        bench.checkpoint().unwrap();
        let file = only_file(folder.path());
        let mut bytes = fs::read(&file).unwrap();
        damage(&mut bytes);
        fs::write(&file, bytes).unwrap();
        bench.kill_host();
        for text in [why, file.to_str().unwrap()] {
            assert_fails(bench.entries(), ErrorKind::ActorDied, text);
        }
        bench.cluster.await_emptiness();
    }
}

#[test]
fn a_checkpoint_that_cannot_be_written_is_reported_and_the_actor_goes_on() {
    let scratch = Scratch::new();
    let folder = scratch.path().join("checkpoints");
    let bench = Bench::new(&[uri(&folder)], 0);
    // A file in the folder's place stops root too.
    fs::write(&folder, "").unwrap();
    bench.append(0..5);
    assert_fails(bench.checkpoint(), ErrorKind::Io, folder.to_str().unwrap());
    bench.kill_host();
    assert_eq!(bench.entries(), Ok((0..5).collect()));

    let mut driver = this_binary("a_driver_that_checkpoints_every_call");
    let mut driver = Process::spawn(bench.cluster.aim(&mut driver));
    assert!(driver.await_exit().success());
    assert!(driver.stderr().contains("Journal failed: cannot write"));

    fs::remove_file(&folder).unwrap();
    assert_eq!(bench.checkpoint(), Ok(6));
}

common::programs![a_driver_that_checkpoints_every_call];

fn a_driver_that_checkpoints_every_call() {
    let rt = Runtime::start().unwrap();
    let journal = JournalHandle::new(&rt.with_checkpoint_every(1));
    for _ in 0..2 {
        rt.get(&journal.entries(&rt)).unwrap();
    }
}

#[cfg(feature = "s3")]
mod s3 {
    use std::collections::{HashMap, VecDeque};
    use std::io::{self, BufRead, BufReader, Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::sync::{Arc, Mutex};
    use std::{env, thread};

    use super::*;

    #[derive(Clone, Copy)]
    enum Fault {
        Refuse(u16),
        /// No answer comes until the test hangs up.
        Stall,
    }

    /// A bucket that meets each request but a deletion with the next fault, if there is one.
    #[derive(Default)]
    struct Bucket {
        objects: HashMap<String, Vec<u8>>,
        faults: VecDeque<Fault>,
        stalled: Vec<TcpStream>,
    }

    impl Bucket {
        fn answer(&mut self, mut client: TcpStream) -> io::Result<()> {
            let mut reader = BufReader::new(&client);
            let lines = reader.by_ref().lines().map_while(io::Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let request = head
                .first()
                .and_then(|line| line.split_once('?')?.0.split_once(' '));
            let Some((method, path)) = request else {
                return Ok(());
            };
            let length = head
                .iter()
                .find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
            reader.read_exact(&mut body)?;
            let (status, body) = match (self.faults.pop_front_if(|_| method != "DELETE"), method) {
                (Some(Fault::Stall), _) => {
                    self.stalled.push(client);
                    return Ok(());
                }
                (Some(Fault::Refuse(status)), _) => (status, vec![]),
                (None, "PUT") => (
                    self.objects.insert(path.into(), body).map_or(200, |_| 200),
                    vec![],
                ),
                (None, "GET") => self
                    .objects
                    .get(path)
                    .map_or((404, vec![]), |o| (200, o.clone())),
                (None, _) => (self.objects.remove(path).map_or(404, |_| 204), vec![]),
            };
            let length = body.len();
            write!(
                client,
                "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {length}\r\n\r\n"
            )?;
            client.write_all(&body)
        }
    }

    fn mocked() -> (Bench, Arc<Mutex<Bucket>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let bucket = Arc::<Mutex<Bucket>>::default();
        let served = Arc::clone(&bucket);
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|client| _ = served.lock().unwrap().answer(client))
        });
        let settings = [
            ("DISTA_CHECKPOINT_URI", "s3://bucket/jobs"),
            ("AWS_ENDPOINT_URL", &endpoint),
            ("AWS_ENDPOINT_URL_S3", ""),
            ("AWS_ACCESS_KEY_ID", "key"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            ("AWS_SESSION_TOKEN", ""),
        ];
        (Bench::new(&settings, 0), bucket)
    }

    #[test]
    fn faults_that_pass_are_retried() {
        let (bench, bucket) = mocked();
        let bucket = || bucket.lock().unwrap();
        bench.append(0..5);
        bucket()
            .faults
            .extend([Fault::Refuse(500), Fault::Refuse(503)]);
        assert_eq!(bench.checkpoint(), Ok(5));
        assert!(
            bucket()
                .objects
                .keys()
                .all(|key| key.starts_with("/bucket/jobs/actor-"))
        );

        bucket().faults.extend([Fault::Refuse(503), Fault::Stall]);
        bench.kill_host();
        eventually("the read stalls", || bucket().stalled.pop());
        assert_eq!(
            (bench.entries(), bench.runs.count()),
            (Ok((0..5).collect()), 5)
        );
        assert!(bucket().faults.is_empty());
        bench.rt.kill(bench.journal);
        until("none is left", || bucket().objects.is_empty());
    }

    #[test]
    fn other_faults_are_clear_errors_and_the_last_good_checkpoint_stays() {
        let (bench, bucket) = mocked();
        let bucket = || bucket.lock().unwrap();
        bench.append(0..5);
        bench.checkpoint().unwrap();
        let good = bucket().objects.clone();
        bench.append(5..8);
        for (status, attempts, text) in [(403, 1, "check the credentials"), (500, 5, "5 attempts")]
        {
            bucket()
                .faults
                .extend(vec![Fault::Refuse(status); attempts]);
            assert_fails(bench.checkpoint(), ErrorKind::Io, text);
            assert!(bucket().faults.is_empty());
            assert_eq!(bucket().objects, good);
        }
        bench.kill_host();
        assert_eq!(bench.entries(), Ok((0..8).collect()));
    }

    #[test]
    fn a_checkpoint_that_cannot_be_read_ends_the_actor_with_the_cause() {
        let (bench, bucket) = mocked();
        bench.checkpoint().unwrap();
        bucket.lock().unwrap().faults.push_back(Fault::Refuse(403));
        bench.kill_host();
        for text in ["s3://bucket/jobs/actor-", "403 Forbidden"] {
            assert_fails(bench.entries(), ErrorKind::ActorDied, text);
        }
    }

    #[test]
    #[ignore = "needs MinIO: set AWS_ENDPOINT_URL, the AWS keys and DISTA_TEST_BUCKET"]
    fn an_actor_is_restored_from_minio() {
        env::var("AWS_ENDPOINT_URL").expect("this test never goes to Amazon");
        let uri = format!("s3://{}/actors", env::var("DISTA_TEST_BUCKET").unwrap());
        let bench = Bench::new(&[("DISTA_CHECKPOINT_URI", &uri)], 10);
        bench.append(0..25);
        assert_eq!(bench.checkpoint(), Ok(25));
        assert_eq!(bench.cluster.head_metric("checkpoints_total"), 3);
        bench.kill_host();
        assert_eq!(
            (bench.entries(), bench.runs.count()),
            (Ok((0..25).collect()), 25)
        );
        assert!(
            bench
                .workers
                .iter()
                .all(|worker| worker.stderr().is_empty())
        );
    }
}
