import java.io.File;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.gradient.DefaultGradient;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.nn.updater.BaseMultiLayerUpdater;
import org.deeplearning4j.nn.workspace.LayerWorkspaceMgr;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.indexing.INDArrayIndex;
import org.nd4j.linalg.indexing.NDArrayIndex;
import org.nd4j.shade.jackson.databind.JsonNode;
import org.nd4j.shade.jackson.databind.ObjectMapper;

/** Has DL4J open each job's zip, apply the job's gradients with its own updater, and save it. */
public class Resume {
    public static void main(String[] arguments) throws Exception {
        ObjectMapper json = new ObjectMapper();
        for (JsonNode job : json.readTree(new File(arguments[0]))) {
            File source = new File(job.get("source").asText());
            Model model;
            BaseMultiLayerUpdater<?> updater;
            int iteration, epoch;
            if (job.get("graph").asBoolean()) {
                ComputationGraph graph = ModelSerializer.restoreComputationGraph(source, true);
                model = graph;
                updater = graph.getUpdater();
                iteration = graph.getIterationCount();
                epoch = graph.getEpochCount();
            } else {
                MultiLayerNetwork network = ModelSerializer.restoreMultiLayerNetwork(source, true);
                model = network;
                updater = (BaseMultiLayerUpdater<?>) network.getUpdater();
                iteration = network.getIterationCount();
                epoch = network.getEpochCount();
            }
            INDArray view = model.getGradientsViewArray();
            for (JsonNode step : job.get("steps")) {
                double[] sums = json.treeToValue(step.get("gradient_sum"), double[].class);
                view.assign(Nd4j.createFromArray(sums).reshape(view.shape()).castTo(view.dataType()));
                DefaultGradient gradient = new DefaultGradient(view);
                for (String name : model.paramTable().keySet()) {
                    JsonNode slice = job.get("slices").get(name);
                    INDArrayIndex range = NDArrayIndex.interval(slice.get(0).asLong(), slice.get(1).asLong());
                    gradient.setGradientFor(name, view.reshape(view.length()).get(range));
                }
                int batchSize = step.get("batch_size").asInt();
                updater.update(gradient, iteration++, epoch, batchSize, LayerWorkspaceMgr.noWorkspaces());
                model.params().subi(view.reshape(model.params().shape()));
                model.applyConstraints(iteration, epoch);
                epoch += step.get("ends_epoch").asBoolean() ? 1 : 0;
            }
            ModelSerializer.writeModel(model, new File(job.get("target").asText()), true);
        }
    }
}
