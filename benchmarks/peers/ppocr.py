"""PP-OCRv6 small, as RapidOCR's wheel has it. Each line of stdin lists images, and is answered with their texts."""

import json
import sys

import cv2
from rapidocr import RapidOCR
from rapidocr.ch_ppocr_rec import TextRecInput


def main() -> None:
    recogniser = RapidOCR(params={"Global.log_level": "error", "Global.use_det": False, "Global.use_cls": False})
    recogniser(cv2.imread(sys.argv[1]))  # This loads the model.
    for request in sys.stdin:
        # Given all lines at once, it sorts them by width and batches them.
        lines = TextRecInput([cv2.imread(path) for path in json.loads(request)])
        print(json.dumps(recogniser.text_rec(lines).txts), flush=True)


if __name__ == "__main__":
    main()
