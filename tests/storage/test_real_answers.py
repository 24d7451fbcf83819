"""What real stores answer, and their emulators do not. A proxy injects it."""

import errno
import multiprocessing
import os
import re
import socket
import subprocess
import sys

import pytest

import ckpt
import converters
from ckpt.core.errors import DeniedError, ExistsError, StorageError
from ckpt.storage import linux
from ckpt.storage.location import locate
from ckpt.storage.remote import retries
from samples.local_stores import azure_connection
from tests.stock import FIXTURES, one_table, rand, write_dcp
from tests.storage.proxy import LOSE, Answer, error, proxy_to
from tests.storage.test_storage import LARGE, open_uploads

pytestmark = pytest.mark.slow
ADDRESSES = {"s3": "AWS_ENDPOINT_URL", "az": "AZURE_STORAGE_CONNECTION_STRING", "gs": "STORAGE_EMULATOR_HOST"}
SMALL = FIXTURES / "dcp_torchrec-torch2.13"
only_s3 = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


@pytest.fixture(params=list(ADDRESSES))
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(bucket, monkeypatch):
    variable = ADDRESSES[bucket[:2]]
    port = re.search(r"127\.0\.0\.1:(\d+)", os.environ[variable])[1]
    with proxy_to(int(port)) as proxy:
        monkeypatch.setenv(variable, os.environ[variable].replace(f":{port}", f":{proxy.server_port}"))
        yield proxy


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that retries would have waited."""
    waited = []
    next_pause = retries.Retries.next_pause

    def at_once(self, trouble):
        pause = next_pause(self, trouble)
        waited.append(pause or 0)
        return pause and 0

    monkeypatch.setattr(retries.Retries, "next_pause", at_once)
    return waited


@pytest.fixture
def large(tmp_path):
    """A checkpoint whose one file takes several parts."""
    return write_dcp(tmp_path / "large", one_table(rand(40_000, 64)))


def is_write(request):
    return request.method in ("PUT", "POST")


def ends_upload(request, name):
    """Whether it is the request after which the object of this name exists."""
    if request.query.get("uploadType"):
        return name == request.query.get("name") and not request.headers.get("content-range", "*").endswith("*")
    is_part = "partNumber" in request.query or request.query.get("comp") == "block" or "uploads" in request.query
    return is_write(request) and request.path.endswith(name) and not is_part


def test_a_minute_of_throttling_is_ridden_out(bucket, proxy, pauses, caplog):
    proxy.rule = lambda request: error(503, "SlowDown") if is_write(request) and sum(pauses) < 60 else None
    ckpt.sync(SMALL, bucket)
    assert ckpt.diff(SMALL, bucket).equal
    assert sum(pauses) >= 60
    assert caplog.text.count("Trying again for up to 90 seconds") == 1


def test_every_part_of_a_file_is_retried(bucket, proxy, pauses):
    seen = []

    def every_other_write(request):
        seen.extend([request] * is_write(request))
        return error(500, "InternalError") if is_write(request) and len(seen) % 2 else None

    proxy.rule = every_other_write
    (locate(bucket) / "f").write_bytes(LARGE)
    assert (locate(bucket) / "f").read_bytes(len(LARGE)) == LARGE
    assert len(pauses) >= 3


@pytest.mark.long_except("s3-*")
@pytest.mark.parametrize("fails", [lambda request: True, lambda request: request.method not in ("GET", "HEAD")])
def test_an_outage_ends_a_command_after_one_deadline(bucket, proxy, pauses, run, caplog, fails):
    proxy.rule = lambda request: error(503, "ServerBusy") if fails(request) else None
    output = run("reshard", SMALL, bucket, "--world-size", 2, code=1).output
    assert sum(pauses) == pytest.approx(retries.DEADLINE)
    assert sum(map(fails, proxy.requests)) <= len(pauses), "a library has retried on its own"
    assert "error: Cannot" in output
    assert not any(record.exc_info for record in caplog.records)


def test_an_address_that_never_answers_is_given_up_early(bucket, pauses, monkeypatch):
    variable = ADDRESSES[bucket[:2]]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv(variable, re.sub(r"127\.0\.0\.1:\d+", address, os.environ[variable]))
        with pytest.raises(StorageError, match="Check the store's address"):
            ckpt.inspect(bucket)
    assert 0 < sum(pauses) <= retries.FIRST_CONTACT + 1e-6


def test_final_answers_are_not_retried(bucket, proxy, pauses, run):
    file = locate(bucket) / "f"
    file.write_bytes(b"abc")
    proxy.first(1, lambda request: request.method == "GET", error(416, "InvalidRange"))
    assert file.open().read_at(3, 1) == b""
    assert re.search("no (bucket|container) 'absent'", run("sync", SMALL, f"{bucket[:5]}absent/a", code=1).stderr)
    proxy.rule = lambda request: error(403, "AccessDenied")
    with pytest.raises(DeniedError, match="Check the credentials"):
        file.info()
    assert not pauses


@only_s3
@pytest.mark.parametrize("answer", [error(400, "IncompleteBody"), error(409, "ConditionalRequestConflict")])
def test_what_s3_asks_to_be_sent_again_is(bucket, proxy, pauses, answer):
    met = proxy.first(2, is_write, answer)
    (locate(bucket) / "f").write_bytes(b"abc", exclusive=True)
    assert (len(met), (locate(bucket) / "f").read_bytes(3)) == (2, b"abc")


@pytest.mark.long_except("*-False-False")
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_write_whose_answer_is_lost_is_recognized(bucket, proxy, pauses, large, is_large, overwrite):
    source = large if is_large else SMALL
    target = f"{bucket}/a.safetensors"
    if overwrite:
        locate(target).write_bytes(b"old")
    key = locate(target).path.partition("/")[2]
    lost = proxy.first(1, lambda request: ends_upload(request, key), LOSE)
    converters.convert(source, target, overwrite=overwrite)
    assert lost and ckpt.verify(target).ok


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_google_refuses_a_name_that_is_taken_unless_by_us(bucket, proxy):
    """The emulator ignores the condition, so the proxy holds it."""
    file = locate(bucket) / "f"

    def conditional(request):
        is_repeated = len([one for one in proxy.requests if one.query.get("upload_id")]) > 1
        if request.query.get("ifGenerationMatch") == "0" and is_repeated:
            return error(412)
        return LOSE if request.query.get("upload_id") else None

    proxy.rule = conditional
    file.write_bytes(b"ours", exclusive=True)
    with pytest.raises(ExistsError, match="exists"):
        file.write_bytes(b"ours", exclusive=True)
    assert file.read_bytes(4) == b"ours"


@pytest.mark.long_except("answer0-*")
@only_s3
@pytest.mark.parametrize("answer", [error(501, "NotImplemented"), error(400, "NotImplemented")])
def test_a_service_without_conditional_writes(bucket, proxy, large, answer, caplog):
    proxy.rule = lambda request: answer if "if-none-match" in request.headers else None
    converters.convert(large, f"{bucket}/a.pt")
    converters.reshard(large, f"{bucket}/b", ckpt.Topology(2))
    assert ckpt.diff(f"{bucket}/a.pt", f"{bucket}/b").equal
    with pytest.raises(ExistsError, match="exists"):
        locate(f"{bucket}/a.pt").write_bytes(b"", exclusive=True)
    assert caplog.text.count("has no conditional writes") == 1


@only_s3
def test_a_conflict_at_the_end_of_an_upload_starts_a_new_one(bucket, proxy, large):
    def completes(request):
        return request.method == "POST" and "uploadId" in request.query

    proxy.first(1, completes, error(409, "ConditionalRequestConflict"))
    converters.convert(large, f"{bucket}/a.pt")
    assert len({request.query["uploadId"] for request in proxy.requests if completes(request)}) == 2
    assert ckpt.diff(large, f"{bucket}/a.pt").equal
    assert not open_uploads(locate(bucket))


@only_s3
def test_rejected_checksum_trailers_name_the_option(bucket, proxy, run):
    def has_checksum(request):
        return any(name.startswith(("x-amz-checksum-crc", "x-amz-trailer")) for name in request.headers)

    proxy.rule = lambda request: error(501, "NotImplemented") if has_checksum(request) else None
    option = re.search(r"--storage-option (\S+)\.$", run("sync", SMALL, bucket, code=1).stderr.strip())[1]
    run("sync", SMALL, bucket, "--storage-option", option)


@only_s3
def test_listings_go_on_after_an_empty_page(bucket, proxy):
    ckpt.sync(SMALL, f"{bucket}/step-1")
    (locate(bucket) / "first").write_bytes(b"")
    page = "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken/></ListBucketResult>"
    is_first = lambda request: "list-type" in request.query and "continuation-token" not in request.query  # noqa: E731
    proxy.rule = lambda request: Answer(200, page) if is_first(request) else None
    assert [step.complete for step in ckpt.ls(bucket).steps] == [True]


@only_s3
def test_open_uploads_are_found_on_later_pages(bucket, proxy):
    folder = locate(bucket)
    upload = folder.store.call("write", "create_multipart_upload", (folder / "f").path)
    pages = {
        None: "<IsTruncated>true</IsTruncated><NextKeyMarker>e</NextKeyMarker>",
        "e": f"<Upload><Key>{upload['Key']}</Key><UploadId>{upload['UploadId']}</UploadId></Upload>",
    }

    def in_pages(request):
        page = f"<ListMultipartUploadsResult>{pages[request.query.get('key-marker')]}</ListMultipartUploadsResult>"
        return Answer(200, page) if "uploads" in request.query else None

    assert open_uploads(folder)
    proxy.rule = in_pages
    folder.store.abort_uploads(folder.path, lambda name: name == "f")
    proxy.rule = lambda request: None
    assert not open_uploads(folder)


def is_copy(request):
    return "rewriteTo" in request.path or not request.headers.keys().isdisjoint(
        {"x-amz-copy-source", "x-ms-copy-source"}
    )


def sources(tmp_path):
    """A folder, a step with parts and side files, one file, and files that are their own markers."""
    converters.convert(SMALL, tmp_path / "a.pt")
    step = FIXTURES / "torcheasyrec-1.3" / "model.ckpt-16"
    return [SMALL, step, tmp_path / "a.pt", FIXTURES / "ranks_torchrec-torch2.13"]


@pytest.mark.long_except("gs")
def test_a_first_sync_needs_no_copy_and_no_delete(bucket, proxy, tmp_path, caplog):
    proxy.rule = lambda request: error(403, "AccessDenied") if request.method == "DELETE" else None
    for number, source in enumerate(sources(tmp_path)):
        target = f"{bucket}/{number}/{source.name}"
        assert ckpt.sync(source, target).copied
        assert ckpt.diff(source, target).equal
        assert ckpt.sync(source, target).unchanged
    ckpt.save(f"{bucket}/saved", {"step": 1})
    converters.reshard(f"{bucket}/saved", f"{bucket}/resharded", ckpt.Topology(2))
    assert not any(map(is_copy, proxy.requests))
    assert not [name for name in locate(bucket).walk() if ".ckpt-" in name.replace("model.ckpt-16", "")]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    writes = sum(map(is_write, proxy.requests))
    with pytest.raises(DeniedError, match="permission to delete"):
        ckpt.save(f"{bucket}/saved", {"step": 2}, overwrite=True)
    with pytest.raises(DeniedError, match="permission to delete"):
        converters.reshard(sources(tmp_path / "again")[1], f"{bucket}/step", ckpt.Topology(2))
    assert sum(map(is_write, proxy.requests)) == writes


@pytest.mark.long
@pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
def test_a_bucket_that_refuses_copies(bucket, proxy, tmp_path):
    refusal = error(501, "NotImplemented") if bucket.startswith("s3") else error(400)
    proxy.rule = lambda request: refusal if is_copy(request) else None
    step = sources(tmp_path)[1]
    ckpt.sync(step, f"{bucket}/a")
    assert not any(map(is_copy, proxy.requests))
    ckpt.sync(f"{bucket}/a", f"{bucket}/b")
    converters.reshard(step, f"{bucket}/a", ckpt.Topology(2), overwrite=True)
    assert any(map(is_copy, proxy.requests))
    assert ckpt.verify(f"{bucket}/a").ok and ckpt.diff(step, f"{bucket}/b").equal


@pytest.mark.long_except("s3-False")
@pytest.mark.parametrize("hides_missing_keys", [False, True])
@only_s3
def test_the_rights_to_one_prefix_are_enough(bucket, proxy, hides_missing_keys, run):
    root = f"{bucket}/team/job"
    allowed = f"{locate(root).path.partition('/')[2]}/"
    written = set()

    def policy(request):
        key = request.query.get("prefix", request.path.removeprefix("/bucket/"))
        if is_write(request):
            written.add(key)
        is_hidden = hides_missing_keys and request.method == "HEAD" and key not in written
        return None if key.startswith(allowed) and not is_hidden else error(403, "AccessDenied")

    proxy.rule = policy
    with ckpt.CheckpointManager(root, max_to_keep=2, full_every=2) as manager:
        assert manager.load({"step": 0}) is None
        for step in (1, 2, 3, 4):
            manager.save(step, {"step": step})
        assert manager.load({"step": 0}) == 4
    run("sync", SMALL, f"{root}/step-5")
    run("convert", f"{root}/step-5", f"{root}/a.pt")
    run("verify", f"{root}/a.pt")
    run("prune", root, "--keep", 2)
    assert run("ls", root, "--json")["steps"][-1]["step"] == 5
    assert "Check the credentials" in run("ls", f"{bucket}/team/other", code=1).stderr


def test_two_accounts_are_two_places(az, run):
    port = int(re.search(r":(\d+)/", os.environ[ADDRESSES["az"]])[1])
    path = az.removeprefix("az://bucket/")
    one = f"abfs://bucket@one.dfs.core.windows.net/{path}"
    two = f"abfss://bucket@two.dfs.core.windows.net/{path}"
    ckpt.sync(SMALL, one)
    assert "are the same" in run("sync", one, az, code=2).stderr
    assert "is in the account 'two'" in run("sync", one, two, code=2).stderr
    options = {"abfss": {"connection_string": azure_connection(port, "two")}}
    assert "@two." in ckpt.sync(one, two, storage_options=options).destination
    locate(one).remove_tree()
    assert ckpt.diff(SMALL, two, storage_options=options).equal


def test_an_interrupt_does_not_wait_for_the_deadline():
    responsiveness = retries.Responsiveness()
    responsiveness.has_answered = True
    assert retries.Retries(responsiveness).next_pause("trouble")
    with retries.without_retries():
        assert retries.Retries(responsiveness).next_pause("trouble") is None


@pytest.mark.parametrize("call", ["link", "replace"])
def test_a_link_or_a_rename_that_nfs_has_sent_twice(tmp_path, monkeypatch, call):
    once = getattr(os, call)
    monkeypatch.setattr(os, call, lambda *args, **options: [once(*args, **options) for _ in range(2)])
    converters.convert(SMALL, tmp_path / "a.pt")
    converters.reshard(SMALL, tmp_path / "b", ckpt.Topology(2))
    assert ckpt.diff(tmp_path / "a.pt", tmp_path / "b").equal
    with pytest.raises(ExistsError, match="exists"):
        locate(tmp_path / "a.pt").write_bytes(b"", exclusive=True)


@pytest.mark.parametrize("known_by", ["its answers", "its name"])
def test_mountpoint_for_s3_is_refused_before_any_data_moves(tmp_path, monkeypatch, run, known_by):
    def not_implemented(*args, **options):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if known_by == "its name":
        monkeypatch.setattr(linux, "mount_source", lambda device: "mountpoint-s3")
    else:
        monkeypatch.setattr(os, "replace", not_implemented)
    for command in ("sync", "convert"):
        assert "s3://BUCKET/PATH" in run(command, SMALL, tmp_path / "new" / "a", code=1).stderr
    with pytest.raises(StorageError, match="s3://BUCKET/PATH"):
        ckpt.save(tmp_path / "a", {"t": rand(3)})
    assert not os.listdir(tmp_path)
    run("verify", SMALL)


@pytest.mark.long_except("s3")
def test_a_checkpoint_that_was_opened_before_a_fork(bucket):
    converters.convert(SMALL, f"{bucket}/a.safetensors")
    opened = ckpt.open(f"{bucket}/a.safetensors")
    key = next(iter(opened))
    want = ckpt.open(SMALL)[key][...]

    def read():
        assert (opened[key][...] == want).all()

    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    read()


def test_a_request_that_google_never_answers_ends(isolated, monkeypatch, pauses):
    pytest.importorskip("gcsfs")
    monkeypatch.setattr(retries, "SILENCE", 0.1)
    monkeypatch.setattr(retries, "FIRST_CONTACT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(StorageError, match="Timeout"):
            locate("gs://bucket/a", {"token": "anon"}).info()
    assert any(pauses)


@pytest.mark.long
def test_a_forked_child_exits_and_leaves_the_parent_its_client(bucket):
    program = f"""
import os, signal, sys
from ckpt.storage.location import locate
file = locate("{bucket}/a")
file.write_bytes(b"abc")
if not os.fork():
    signal.alarm(20)
    sys.exit(file.read_bytes(3) != b"abc")
assert os.wait()[1] == 0 and file.read_bytes(3) == b"abc"
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=90)
