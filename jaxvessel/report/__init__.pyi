from .preview import Layer as Layer
from .preview import Preview as Preview
from .preview import Ring as Ring
from .write import write_report as write_report
