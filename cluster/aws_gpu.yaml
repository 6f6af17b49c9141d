# A small head and four spot GPU machines on AWS, for an archive in S3.
# It passes Ray's schema, but has not been launched. Fill in the image and the instance profile.
# From the source folder, with boto3 installed:
#
#   python -m pip wheel --no-deps -w dist .
#   ray up cluster/aws_gpu.yaml
#   ray submit cluster/aws_gpu.yaml cluster/segment_job.py -- s3://BUCKET/images s3://BUCKET/results
#   ray down cluster/aws_gpu.yaml    # the machines cost money until then
cluster_name: jaxvessel-aws
max_workers: 4

provider:
  type: aws
  region: us-east-1 # the bucket's region
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it only hands out work
    node_config:
      InstanceType: m6i.xlarge
      # An Ubuntu 24.04 image with NVIDIA driver 580 or later, such as the Deep Learning Base AMI.
      ImageId: &image ami-YOUR_IMAGE
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
  gpu:
    min_workers: 4 # a run uses the nodes that are up; it does not ask for more
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6.4xlarge # one GPU, and 16 cores to decode for it
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      # Ray gives only the head a role. This one must be allowed to read and write the bucket.
      IamInstanceProfile: {Arn: "arn:aws:iam::YOUR_ACCOUNT:instance-profile/YOUR_PROFILE"}

file_mounts:
  ~/jaxvessel-dist: dist

setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3-venv
  - test -d ~/jaxvessel-env || python3 -m venv ~/jaxvessel-env
  - grep -q jaxvessel-env ~/.bashrc || echo 'export PATH=~/jaxvessel-env/bin:$PATH' >> ~/.bashrc
  - ~/jaxvessel-env/bin/pip uninstall -y jaxvessel # or pip would keep old code of the same version

head_setup_commands:
  - ~/jaxvessel-env/bin/pip install ray==2.61.0 boto3 "$(ls -t ~/jaxvessel-dist/jaxvessel-*.whl | head -1)[s3]"

worker_setup_commands:
  - ~/jaxvessel-env/bin/pip install ray==2.61.0 "$(ls -t ~/jaxvessel-dist/jaxvessel-*.whl | head -1)[cuda,s3]"

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_USAGE_STATS_REPORT_URL=disabled:// ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
