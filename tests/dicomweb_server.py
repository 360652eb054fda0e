"""A conformant DICOMweb server on loopback. Tests override handler methods to simulate nonconformant servers."""

import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, urlsplit

from pydicom import Dataset


def encode_attributes(**values):
    (dataset := Dataset()).update(values)
    return dataset.to_json_dict()


class DicomWebHandler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.query, segments = dict(parse_qsl(url.query)), url.path.split("/")[2:]
        keywords = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")
        uids = dict(zip(keywords, segments[1::2], strict=False))
        filters = uids | {key: self.query[key] for key in (*keywords, "Modality") if key in self.query}
        start_date, _, end_date = self.query.get("StudyDate", "-9").partition("-")
        datasets = [
            dataset
            for dataset in self.server.datasets
            if all(dataset.get(key) == value for key, value in filters.items())
            and start_date <= dataset.get("StudyDate", "") <= end_date
        ]
        if segments[-1] in ("studies", "series", "instances"):
            self.send_search("/".join(segments[::2]), self.find_matches(segments[-1], datasets))
        elif not datasets:
            self.send_body(404)
        elif segments[-1] != "metadata":
            self.send_frame(datasets[0])
        elif "SOPInstanceUID" in uids:
            self.send_instance_metadata(datasets[0])
        else:
            self.send_series_metadata(datasets)

    def find_matches(self, level, datasets):
        keywords = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"][
            : ["studies", "series", "instances"].index(level) + 1
        ]
        groups = {}
        for dataset in datasets:
            groups.setdefault(tuple(dataset.get(keyword) for keyword in keywords), []).append(dataset)
        return [
            encode_attributes(
                **dict(zip(keywords, uids, strict=True)),
                **(
                    {"NumberOfStudyRelatedSeries": len({d.SeriesInstanceUID for d in group})}
                    if level == "studies"
                    else {}
                ),
                **(
                    {"NumberOfSeriesRelatedInstances": len(group), "Modality": group[0].Modality}
                    if level == "series"
                    else {}
                ),
            )
            for uids, group in groups.items()
        ]

    def send_search(self, resource, matches, headers=()):
        """Send one page of `matches`. `resource` is the request path without its UIDs, such as "studies/series"."""
        offset, limit = int(self.query.get("offset", 0)), int(self.query.get("limit", 100))
        if limit > 200:  # as Azure's DICOM service does
            self.send_body(400)
        else:
            self.send_json(matches[offset : offset + limit], headers)

    def encode_metadata(self, dataset):
        return dataset[:0x7FE00000].to_json_dict()

    def send_series_metadata(self, datasets):
        self.send_json(list(map(self.encode_metadata, datasets)))

    def send_instance_metadata(self, dataset):
        self.send_json([self.encode_metadata(dataset)])

    def send_frame(self, dataset):
        self.send_parts("application/octet-stream", dataset.PixelData)

    def send_parts(self, content_type, *parts):
        body = b"".join(b"--limit\r\nContent-Type: %b\r\n\r\n%b\r\n" % (content_type.encode(), part) for part in parts)
        self.send_body(200, body + b"--limit--", [("Content-Type", "multipart/related; boundary=limit")])

    def send_json(self, items, headers=()):
        self.send_body(200 if items else 204, json.dumps(items).encode() if items else b"", headers)

    def send_body(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in (*headers, ("Content-Length", str(len(body)))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def start_dicomweb(datasets, handler=DicomWebHandler, certificate_and_key=None):
    """Yield a running server with a `url` attribute. Tests may reassign its `datasets` and `RequestHandlerClass`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if certificate_and_key:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*certificate_and_key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.datasets = datasets
        server.url = f"{'https' if certificate_and_key else 'http'}://127.0.0.1:{server.server_port}/dicom-web"
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
