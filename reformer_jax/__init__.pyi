from .analysis.score import Analysis as Analysis
from .analysis.score import score as score
from .config_files import load_config as load_config
from .data.dataset import read_scenes as read_scenes
from .data.packing import pack as pack
from .errors import UserError as UserError
from .figures.explanation import Explanation as Explanation
from .formats.scene_file import write_scenes as write_scenes
from .inference.folder import upload as upload
from .inference.model import Model as Model
from .inference.model import load as load
from .metrics.captions import score_captions as score_captions
from .metrics.graphs import score_graphs as score_graphs
from .scene import Relation as Relation
from .scene import Scene as Scene
from .training.run import train as train
from .training.scst.reward import Samples as Samples
from .training.scst.reward import cider_reward as cider_reward

__version__: str
